#include "client/backends/cpu_round/stager.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>

#include "common/core/tensor.h"
#include "common/memory/host_memory.h"
#include "common/trace/trace.h"

namespace gradkv {
namespace {

template <typename T>
void KeepLarger(std::shared_ptr<T>& kept, const std::shared_ptr<T>& used) {
  if (used && (!kept || kept->size() < used->size())) kept = used;
}

void PointAt(TensorView& tensor, void* buffer) {
  tensor.data = buffer;
  tensor.device = {};
}

}  // namespace

// Pins may not share a page, so it takes a spare one and uses whole pages only.
PinnedBuffer::PinnedBuffer(Pool& pool, Gpu& gpu, std::size_t bytes)
    : size_(RoundUp(std::max<std::size_t>(bytes, 1), PageSize())),
      memory_(pool.Allocate(size_ + PageSize(), Purpose::kStaging)),
      data_(memory_.data() + (-reinterpret_cast<std::uintptr_t>(memory_.data()) % PageSize())),
      pin_(gpu.Pin(data_, size_)) {}

// An operation that never ran may have a push's copy still on its way to `pinned`.
Staging::~Staging() {
  Fence pending;
  for (std::shared_ptr<Event>& event : copying) pending.Add(nullptr, std::move(event));
  pending.Synchronize();
}

Attachments Stager::Stage(Request& request) {
  kept_.resize(keys_.size());
  const std::shared_ptr<const Fence> fence = gpus_.RecordFence(request);
  Attachments attachments;
  attachments.reserve(request.transfers.size());
  for (const Transfer& transfer : request.transfers)
    attachments.push_back(Reserve(request, transfer));

  std::optional<trace::Span> copying;
  if (trace::On() && request.kind == Request::Kind::kPush) {
    std::size_t bytes = 0;
    for (const Transfer& transfer : request.transfers) bytes += keys_[transfer.key].bytes;
    copying.emplace(trace::Kind::kCopy, trace::Subject{.bytes = bytes});
  }
  for (std::size_t i = 0; i < attachments.size(); ++i) {
    if (!attachments[i]) continue;
    Transfer& transfer = request.transfers[i];
    auto& staging = static_cast<Staging&>(*attachments[i]);
    staging.fence = fence;
    KeepLarger(kept_[transfer.key].host, staging.host);
    KeepLarger(kept_[transfer.key].pinned, staging.pinned);
    StageOuts(request, transfer, staging);
    StageGradients(request, transfer, staging);
  }
  return attachments;
}

// In `pinned`, each GPU gradient has a place of its own. The result takes the first place, over a
// gradient that the pass has read by then; only a training step, which reads its out too, keeps
// that place apart.
std::unique_ptr<Staging> Stager::Reserve(const Request& request, const Transfer& transfer) {
  const LocalKey& key = keys_[transfer.key];
  const bool copies_now = request.kind == Request::Kind::kPush;
  Gpu* any_gpu = nullptr;
  std::size_t places = request.options.training_step ? 1 : 0;
  std::size_t host_bytes = 0;
  for (std::size_t i = 0; i < transfer.gradients.size(); ++i) {
    const TensorView& gradient = transfer.gradients[i];
    if (Gpu* const gpu = gpus_.Find(gradient, i)) {
      any_gpu = gpu;
      ++places;
    } else if (copies_now) {
      host_bytes += key.bytes;
    } else if (!key.Chains(request.options) && heap_.Locate(gradient.data, key.bytes) == 0) {
      host_bytes += key.bytes - key.own.bytes;
    }
  }
  for (std::size_t i = 0; any_gpu == nullptr && i < transfer.outs.size(); ++i) {
    any_gpu = gpus_.Find(transfer.outs[i], i);
  }

  if (host_bytes == 0 && any_gpu == nullptr) return nullptr;
  auto staging = std::make_unique<Staging>();
  const Kept& kept = kept_[transfer.key];
  const auto usable = [&](const auto& buffer, std::size_t bytes) {
    return buffer && buffer->size() >= bytes && (!copies_now || queue_.Idle(transfer.key));
  };
  if (host_bytes > 0) {
    staging->host = usable(kept.host, host_bytes)
                        ? kept.host
                        : std::make_shared<Buffer>(pool_.Allocate(host_bytes, Purpose::kStaging));
  }
  if (const std::size_t bytes = std::max<std::size_t>(places, 1) * key.bytes; any_gpu != nullptr) {
    staging->pinned = usable(kept.pinned, bytes)
                          ? kept.pinned
                          : std::make_shared<PinnedBuffer>(pool_, *any_gpu, bytes);
  }
  return staging;
}

void Stager::StageGradients(const Request& request, Transfer& transfer, Staging& staging) {
  const std::size_t bytes = keys_[transfer.key].bytes;
  const bool copies_now = request.kind == Request::Kind::kPush;
  std::size_t pinned_used = request.options.training_step ? bytes : 0;
  std::size_t host_used = 0;
  for (std::size_t i = 0; bytes > 0 && i < transfer.gradients.size(); ++i) {
    TensorView& gradient = transfer.gradients[i];
    Gpu* const gpu = gpus_.Find(gradient, i);
    if (gpu == nullptr) {
      if (!copies_now) continue;
      std::byte* const copy = staging.host->data() + std::exchange(host_used, host_used + bytes);
      PointAt(gradient, std::memcpy(copy, gradient.data, bytes));
      continue;
    }
    std::byte* const copy =
        staging.pinned->data() + std::exchange(pinned_used, pinned_used + bytes);
    if (copies_now) {  // On the caller's stream, so whatever overwrites the gradient comes after.
      const std::unique_ptr<Stream> stream = gpu->CallerStream(gradient.stream);
      stream->Copy(copy, gradient.data, bytes);
      staging.copying.push_back(stream->Record());
    } else {
      staging.downloads.push_back({gpu, copy, gradient.data, bytes});
    }
    PointAt(gradient, copy);
  }
}

// One staging buffer serves all the GPU outs, in the place of the first.
void Stager::StageOuts(const Request& request, Transfer& transfer, Staging& staging) {
  if (!staging.pinned) return;
  const LocalKey& key = keys_[transfer.key];
  std::byte* const result = staging.pinned->data();
  Tensors outs;
  for (std::size_t i = 0; i < transfer.outs.size(); ++i) {
    TensorView& out = transfer.outs[i];
    if (Gpu* const gpu = gpus_.Find(out, i)) {
      if (i == 0 && request.options.training_step) {
        staging.downloads.push_back(
            {gpu, result + key.own.offset, Advance(out.data, key.own.offset), key.own.bytes});
      }
      staging.uploads.push_back({gpu, out.data, result, key.bytes});
      if (staging.uploads.size() > 1) continue;
      PointAt(out, result);
    }
    outs.push_back(std::move(out));
  }
  transfer.outs = std::move(outs);
}

}  // namespace gradkv
