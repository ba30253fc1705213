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

// The first flush zeroes each total, and the second adds to it.
void Digest(const std::vector<const Offload::Part*>& parts, std::size_t which, Launcher& launcher) {
  for (const Offload::Part* const part : parts) {
    launcher.AddCopy(part->notes->digests + which, nullptr, sizeof(std::uint64_t));
  }
  launcher.Flush();
  for (const Offload::Part* const part : parts) {
    launcher.AddDigest(part->notes->digests + which, part->weights, ShardBytes(*part));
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
  const auto on_gpu =
      std::make_shared<Buffer>(gpu_pool.Allocate(count * kDigestBytes, Purpose::kStaging));
  const auto on_host =
      std::make_shared<Buffer>(memory_.pool().Allocate(count * sizeof(Norms), Purpose::kStaging));
  std::vector<Notes> notes;
  for (std::size_t i = 0; i < count; ++i) {
    notes.push_back({on_gpu, on_host,
                     reinterpret_cast<std::uint64_t*>(on_gpu->data() + (i * kDigestBytes)),
                     new (on_host->data() + (i * sizeof(Norms))) Norms});
  }
  return notes;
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
    launcher.AddCopy(part->pass->value, part->weights, ShardBytes(*part), part->notes->digests);
  }
  launcher.Flush();
}

void Offload::Update(std::span<const Part> parts, std::size_t column_bytes, Stream& stream) {
  if (parts.empty()) return;
  struct HostPass {
    Pass pass;
    const void* gradient;
    std::shared_ptr<Norms> norms;
    Norms* published;
  };
  std::vector<HostPass> passes;
  Buffer staging = memory_.Borrow(column_bytes, &stream);
  for (const Part& part : parts) {
    const auto& [key, owner, in_key, in_slice, in_column, size] = *part.piece;
    const std::size_t width = DTypeSize(part.pass->gradient_dtype);
    const void* gradient = nullptr;
    if (part.gradient == nullptr) {
      gradient = static_cast<const std::byte*>(part.pass->gradients[0]) + (in_slice * width);
    } else {
      std::byte* const staged = staging.data() + (in_column * sizeof(float));
      stream.Copy(staged, part.gradient, size * width);
      gradient = staged;
    }
    passes.push_back({PartOf(*part.pass, in_slice, size), gradient, part.norms, part.notes->norms});
  }
  stream.Call([passes, cpu = cpu_, track = trace::Current()] {
    const trace::Scope scope(track);
    const std::scoped_lock lock(cpu->mu);
    if (cpu->halted) return;
    for (const HostPass& each : passes) {
      cpu->batch.AddPass(each.pass, {&each.gradient, 1}, {}, each.norms.get());
    }
    cpu->batch.Run();
    for (const HostPass& each : passes) {
      if (each.norms) *each.published = *each.norms;  // Whichever part comes last has the total.
    }
  });
  memory_.Return(std::move(staging), &stream);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const Pass& pass = passes[i].pass;
    if (parts[i].result == nullptr) continue;
    stream.Copy(parts[i].result, pass.value, pass.size * DTypeSize(pass.dtype));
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
