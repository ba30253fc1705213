#include "client/backends/device/placement.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "common/core/error.h"

namespace gradkv {
namespace {

class Placer {
 public:
  Placer(const Request& request, Ring& ring, GpuSet& gpus)
      : request_(request), members_(ring.members), alone_(!ring.has_buckets()), gpus_(gpus) {}

  // Checks and allocates. Nothing is queued until every transfer has passed.
  std::unique_ptr<Placement> Place(const Transfer& transfer, const DeviceKey& key) {
    auto placement = std::make_unique<Placement>();
    PlaceOuts(transfer, key, *placement);
    placement->gradients.resize(members_.size());
    const std::vector<const TensorView*> gradients = GradientsByGpu(transfer, key);
    if (request_.options.stage == Stage::kApplyAgreed && !transfer.gradients.empty() &&
        transfer.gradients.size() < members_.size()) {
      throw MakeError(ErrorCode::kInvalidArgument,
                      "step of {}: each GPU reads its own part of an agreed gradient. Pass a copy "
                      "for each of the worker's devices.",
                      Quote(key.name));
    }
    for (std::size_t gpu = 0; gpu < members_.size(); ++gpu) {
      const TensorView* const gradient = gradients[gpu];
      if (gradient == nullptr || key.size == 0) continue;
      placement->gradients[gpu] = gradient->data;
      if (request_.kind != Request::Kind::kPush &&
          gradient->device == members_[gpu].gpu->device()) {
        continue;
      }
      const std::shared_ptr<StreamPool>& memory = members_[gpu].memory;
      placement->copies.push_back({memory, memory->Borrow(gradient->bytes(), nullptr)});
      placement->gradients[gpu] = placement->copies.back().buffer.data();
      copies_.push_back({gpu, gradient, placement->copies.back().buffer.data()});
    }
    return placement;
  }

  // A GPU gradient is copied on its caller's stream, so whatever overwrites it comes after.
  void CopyGradients() const {
    for (const auto& [gpu, gradient, to] : copies_) {
      const Member& member = members_[gpu];
      if (gradient->device.kind == Device::Kind::kHost) {
        member.side->Copy(to, gradient->data, gradient->bytes());
        member.side->Synchronize();
      } else {
        member.gpu->CallerStream(gradient->stream)->Copy(to, gradient->data, gradient->bytes());
      }
    }
  }

 private:
  struct PendingCopy {
    std::size_t gpu;
    const TensorView* gradient;
    void* to;
  };

  std::optional<std::size_t> GpuOf(const TensorView& tensor, std::size_t position) const {
    const Gpu* const gpu = gpus_.Find(tensor, position);
    if (gpu == nullptr) return std::nullopt;
    const auto found =
        std::ranges::find(members_, gpu, [](const Member& m) { return m.gpu.get(); });
    if (found != members_.end()) return found - members_.begin();
    throw MakeError(ErrorCode::kInvalidArgument,
                    "a tensor is on {}, and this store sums on {}, where its first optimizer's "
                    "parameters are. Move it, or create another store for it.",
                    gpu->name(), members_.front().gpu->name());
  }

  // A gradient on the host goes to a GPU that has none.
  std::vector<const TensorView*> GradientsByGpu(const Transfer& transfer,
                                                const DeviceKey& key) const {
    if (transfer.gradients.size() > members_.size()) {
      throw MakeError(
          ErrorCode::kInvalidArgument,
          "push of {}: there are {} gradients, and this worker has {} devices. Pass one "
          "for each, or name more in devices.",
          Quote(key.name), transfer.gradients.size(), members_.size());
    }
    std::vector<const TensorView*> by_gpu(members_.size());
    std::vector<const TensorView*> on_host;
    for (std::size_t i = 0; i < transfer.gradients.size(); ++i) {
      const std::optional<std::size_t> gpu = GpuOf(transfer.gradients[i], i);
      if (!gpu) {
        on_host.push_back(&transfer.gradients[i]);
      } else if (std::exchange(by_gpu[*gpu], &transfer.gradients[i]) != nullptr) {
        throw MakeError(
            ErrorCode::kInvalidArgument,
            "push of {}: two gradients are on {}. Add them up, and pass one for each GPU.",
            Quote(key.name), members_[*gpu].gpu->name());
      }
    }
    for (const TensorView* const gradient : on_host) *std::ranges::find(by_gpu, nullptr) = gradient;
    return by_gpu;
  }

  void PlaceOuts(const Transfer& transfer, const DeviceKey& key, Placement& placement) const {
    for (std::size_t i = 0; i < transfer.outs.size(); ++i) {
      if (const std::optional<std::size_t> gpu = GpuOf(transfer.outs[i], i)) {
        placement.outs.push_back({*gpu, transfer.outs[i].data});
      } else if (request_.options.stage == Stage::kReduce && alone_ &&
                 key.dtype != DType::kFloat32) {
        throw MakeError(ErrorCode::kInvalidArgument,
                        "reduce of {}: a lone GPU has no bucket in which to round the average. "
                        "Pass an out on that GPU.",
                        Quote(key.name));
      } else {
        placement.host_outs.push_back(transfer.outs[i].data);
      }
    }
    for (std::size_t gpu = 0; request_.options.training_step && gpu < members_.size(); ++gpu) {
      if (std::ranges::count(placement.outs, gpu, &Placement::Out::gpu) > 0) continue;
      throw MakeError(
          ErrorCode::kInvalidArgument,
          "step of {}: the parameter is not on {}, which updates a part of it. Keep the "
          "whole model on each of the worker's devices, or use the \"local\" backend.",
          Quote(key.name), members_[gpu].gpu->name());
    }
  }

  const Request& request_;
  const std::vector<Member>& members_;
  const bool alone_;
  GpuSet& gpus_;
  std::vector<PendingCopy> copies_;
};

}  // namespace

// An operation that never ran may have its copies still on their way.
Placement::~Placement() {
  if (!finished && fence && !copies.empty()) fence->Synchronize();
  for (Copy& copy : copies) copy.memory->Return(std::move(copy.buffer), nullptr);
}

Attachments PlaceTensors(const Request& request, const std::deque<DeviceKey>& keys, Ring& ring,
                         GpuSet& gpus) {
  Placer placer(request, ring, gpus);
  Attachments attachments;
  attachments.reserve(request.transfers.size());
  for (const Transfer& transfer : request.transfers) {
    attachments.push_back(placer.Place(transfer, keys[transfer.key]));
  }
  placer.CopyGradients();
  const std::shared_ptr<const Fence> fence = gpus.RecordFence(request);
  const bool stream_ordered =
      request.options.stream_ordered && std::ranges::all_of(attachments, [](const auto& each) {
        return static_cast<const Placement&>(*each).host_outs.empty();
      });
  for (const auto& attachment : attachments) {
    static_cast<Placement&>(*attachment).fence = fence;
    static_cast<Placement&>(*attachment).stream_ordered = stream_ordered;
  }
  return attachments;
}

}  // namespace gradkv
