#include "client/backends/device/offload.h"

#include <algorithm>
#include <utility>

#include "common/core/affinity.h"
#include "common/engine/footprint.h"
#include "common/trace/trace.h"

namespace gradkv {
namespace {

std::size_t ShardBytes(const Offload::Part& part) {
  return part.pass->size * DTypeSize(part.pass->dtype);
}

std::size_t PieceBytes(const Offload::Part& part) {
  return part.piece->size * DTypeSize(part.pass->dtype);
}

void* OnHost(const Offload::Part& part) {
  return PartOf(*part.pass, part.piece->in_slice, part.piece->size).value;
}

// The first flush zeroes each total, and the second adds to it.
void Digest(const std::vector<const Offload::Part*>& parts, std::size_t which, Launcher& launcher) {
  for (const Offload::Part* const part : parts) {
    launcher.AddCopy(&part->notes->on_gpu->digests[which], nullptr, sizeof(std::uint64_t));
  }
  launcher.Flush();
  for (const Offload::Part* const part : parts) {
    launcher.AddDigest(&part->notes->on_gpu->digests[which], part->weights, ShardBytes(*part));
  }
  launcher.Flush();
}

}  // namespace

Offload::Offload(const std::shared_ptr<Gpu>& gpu, int workers, std::optional<std::size_t> limit)
    : memory_(gpu, limit, StreamPool::Side::kHost) {
  const int share = ThreadsPerWorker(workers, kMostThreads);
  const OnCores near(gpu->NearbyCores());
  cpu_ = std::make_shared<Cpu>(std::min(share, UsableCores()));
}

void Offload::Halt() noexcept {
  const std::scoped_lock lock(cpu_->mu);
  cpu_->halted = true;
}

std::vector<Offload::Notes> Offload::MakeNotes(std::size_t count, Pool& gpu_pool) {
  static_assert(sizeof(Record) == kOffloadRecordBytes);
  const auto records =
      std::make_shared<Buffer>(gpu_pool.Allocate(count * sizeof(Record), Purpose::kStaging));
  std::vector<Notes> notes(count, {records});
  for (std::size_t i = 0; i < count; ++i) {
    notes[i].on_gpu = reinterpret_cast<Record*>(records->data()) + i;
  }
  return notes;
}

void Offload::MakeAverages(std::span<const Part> parts, bool carries, Stream& stream,
                           Launcher& launcher) {
  for (const Part& part : parts) {
    if (carries) stream.Copy(part.result, OnHost(part), PieceBytes(part));
    Pass pass = *part.pass;
    pass.weights = pass.value = part.result;
    if (part.gradient != part.result || pass.step.rescale != 1) {
      launcher.AddUpdate(pass, 0, part.piece->size, part.gradient, nullptr);
    }
    if (part.piece->in_slice == 0)
      launcher.AddCopy(&part.notes->on_gpu->norms, nullptr, sizeof(Norms));
  }
  launcher.Flush();
}

void Offload::KeepAverages(std::span<const Part> parts, Stream& stream, Launcher& launcher) {
  for (const Part& part : parts) {
    launcher.AddNorms(&part.notes->on_gpu->norms, part.result, part.piece->size, part.pass->dtype);
  }
  launcher.Flush();
  for (const Part& part : parts) stream.Copy(OnHost(part), part.result, PieceBytes(part));
}

void Offload::FetchEdits(std::span<const Part> parts, Launcher& launcher) {
  std::vector<const Part*> mirrored;
  for (const Part& part : parts) {
    if (part.weights == nullptr || part.piece->in_slice > 0) continue;
    if (part.notes->mirrors) {
      mirrored.push_back(&part);
    } else {
      launcher.AddCopy(part.pass->value, part.weights, ShardBytes(part));
    }
  }
  Digest(mirrored, 1, launcher);
  for (const Part* const part : mirrored) {
    launcher.AddCopy(part->pass->value, part->weights, ShardBytes(*part),
                     part->notes->on_gpu->digests);
  }
  launcher.Flush();
}

void Offload::Update(std::span<const Part> parts, std::size_t column_bytes, Stream& stream) {
  if (parts.empty()) return;
  std::vector<std::pair<Pass, const void*>> passes;  // Each with its gradient.
  Buffer staging;
  for (const Part& part : parts) {
    const auto& [key, owner, in_key, in_slice, in_column, size] = *part.piece;
    const std::size_t width = DTypeSize(part.pass->gradient_dtype);
    const void* gradient = nullptr;
    if (part.gradient == nullptr) {
      gradient = static_cast<const std::byte*>(part.pass->gradients[0]) + (in_slice * width);
    } else {
      if (!staging) staging = memory_.Borrow(column_bytes, &stream);
      std::byte* const staged = staging.data() + (in_column * sizeof(float));
      stream.Copy(staged, part.gradient, size * width);
      gradient = staged;
    }
    passes.emplace_back(PartOf(*part.pass, in_slice, size), gradient);
  }
  stream.Call([passes = std::move(passes), cpu = cpu_, track = trace::Current()] {
    const trace::Scope scope(track);
    const std::scoped_lock lock(cpu->mu);
    if (cpu->halted) return;
    for (const auto& [pass, gradient] : passes) cpu->batch.AddPass(pass, {&gradient, 1}, {});
    cpu->batch.Run();
  });
  if (staging) memory_.Return(std::move(staging), &stream);
  for (const Part& part : parts) {
    if (part.result != nullptr) stream.Copy(part.result, OnHost(part), PieceBytes(part));
  }
}

void Offload::TakeDigests(std::span<const Part> parts, Launcher& launcher) {
  std::vector<const Part*> ended;
  for (const Part& part : parts) {
    if (part.weights == nullptr || !part.notes->only_steps_write ||
        part.piece->in_slice + part.piece->size < part.pass->size) {
      continue;
    }
    part.notes->mirrors = true;
    ended.push_back(&part);
  }
  Digest(ended, 0, launcher);
}

}  // namespace gradkv
