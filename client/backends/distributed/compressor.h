#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "common/kernels/cpu/batch.h"
#include "common/memory/pool.h"
#include "proto/compression.h"
#include "proto/payload.h"

namespace gradkv {

// Compresses one worker's part of a float32 key, a round at a time. Its chunks' places are in
// elements from the start of the part.
class Compressor {
 public:
  Compressor(const wire::Compression& compression, std::size_t size, Pool& pool);

  void DropResidual();

  // Makes one chunk's bytes, unless it must travel as it is. Going by the chunk lets the first
  // leave while the rest are being made.
  std::optional<wire::Bytes> Encode(std::span<const float> chunk, std::size_t begin);

  // Under "fp16" and "bf16": takes a chunk's value, and widens it into the part's `outs`.
  void AddValue(wire::Payload& payload, std::size_t begin, std::size_t size,
                std::span<void* const> outs, CpuBatch& batch);

 private:
  float* residual() const { return reinterpret_cast<float*>(residual_.data()); }

  wire::Compression compression_;
  DType narrow_;
  std::size_t size_;
  Buffer packed_;  // The gradient, and then the value.
  std::vector<void*> outs_;
  Buffer residual_;  // Under "2bit".
};

}  // namespace gradkv
