#include "client/backends/distributed/compressor.h"

#include <algorithm>
#include <array>
#include <cstdint>

#include "common/core/tensor.h"
#include "common/kernels/cpu/convert.h"
#include "common/kernels/cpu/two_bit.h"

namespace gradkv {

Compressor::Compressor(const wire::Compression& compression, std::size_t size, Pool& pool)
    : compression_(compression),
      narrow_(compression.narrow().value_or(DType::kFloat32)),
      size_(size),
      packed_(pool.Allocate(compression.GradientBytes(size), Purpose::kStaging)) {
  if (!compression_.two_bit()) return;
  residual_ = pool.Allocate(size_ * sizeof(float), Purpose::kStaging);
  DropResidual();
}

void Compressor::DropResidual() {
  if (compression_.two_bit()) std::fill_n(residual(), size_, 0.0F);
}

// Chunks begin at multiples of 64 elements, so no two share a word of codes.
std::optional<wire::Bytes> Compressor::Encode(std::span<const float> chunk, std::size_t begin) {
  if (!wire::StaysFinite(chunk, narrow_)) return std::nullopt;
  std::byte* const packed = packed_.data() + compression_.GradientBytes(begin);
  if (compression_.two_bit()) {
    EncodeTwoBit(chunk.data(), residual() + begin, chunk.size(), compression_.threshold(), packed);
  } else {
    Convert(chunk.data(), DType::kFloat32, packed, narrow_, chunk.size());
  }
  return wire::Bytes(packed, compression_.GradientBytes(chunk.size()));
}

// The network cuts a payload anywhere, even inside an element, so it is first made whole.
void Compressor::AddValue(wire::Payload& payload, std::size_t begin, std::size_t size,
                          std::span<void* const> outs, CpuBatch& batch) {
  std::byte* const packed = packed_.data() + (begin * sizeof(std::uint16_t));
  payload.CopyTo(packed, size * sizeof(std::uint16_t));
  if (outs.empty()) return;
  outs_.clear();
  for (void* const out : outs) outs_.push_back(Advance(out, begin * sizeof(float)));
  batch.AddPass(ConversionPass(narrow_, outs_.front(), DType::kFloat32, size),
                std::array<const void*, 1>{packed}, std::span(outs_).subspan(1));
}

}  // namespace gradkv
