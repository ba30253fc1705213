#include "client/runtime/gpu_set.h"

#include <spdlog/fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <cstring>
#include <set>
#include <thread>
#include <utility>

#include "common/core/error.h"
#include "common/core/limits.h"
#include "common/core/log.h"
#include "common/core/tensor.h"
#include "common/core/text.h"

namespace gradkv {
namespace {

struct GpuName {
  bool emulated;
  int index;
};

GpuName Parse(const std::string& name) {
  const std::string lower = Lower(Trim(name));
  const bool emulated = lower.starts_with("emu:");
  if (emulated || lower.starts_with("cuda:")) {
    const char* const end = lower.data() + lower.size();
    int index = -1;
    const auto result = std::from_chars(lower.data() + lower.find(':') + 1, end, index);
    if (result.ptr == end && index >= 0) return {emulated, index};
  }
  throw MakeError(ErrorCode::kInvalidArgument,
                  R"(devices has {}. Name each as "cuda:0", or as "emu:0" for an emulated one.)",
                  Quote(name));
}

void AwaitBriefly(Event& event, std::chrono::steady_clock::time_point deadline) {
  while (!event.Done()) {
    if (std::chrono::steady_clock::now() > deadline) {
      return Log().warn("a GPU is still busy after {} s, and may yet write to a call's outputs",
                        kHaltWait.count());
    }
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

}  // namespace

void Fence::Order(const Gpu* gpu, Stream& stream) const {
  for (const auto& [where, event] : points_) {
    if (where == gpu) stream.Wait(*event);
  }
}

bool Fence::Order(const TensorView& user) const {
  bool ordered = points_.empty();
  for (const auto& [gpu, event] : points_) {
    if (gpu->device() != user.device) continue;
    gpu->CallerStream(user.stream)->Wait(*event);
    ordered = true;
  }
  return ordered;
}

void Fence::Synchronize() const noexcept try {
  const auto deadline = std::chrono::steady_clock::now() + kHaltWait;
  for (const auto& point : points_) AwaitBriefly(*point.second, deadline);
} catch (const Error& error) {
  Log().debug("{}", error.what());  // A GPU that has failed runs nothing more.
}

std::string NcclIdentity(const Gpu& gpu) {
  return gpu.uuid() + Quote(GetEnv("NCCL_HOSTID").value_or(""));
}

void Quiesce(std::span<Stream* const> streams) noexcept {
  Fence fence;
  for (Stream* const stream : streams) {
    try {
      fence.Add(nullptr, stream->Record());
    } catch (const Error& error) {
      Log().debug("{}", error.what());
    }
  }
  fence.Synchronize();
}

void GpuSet::CheckNames(const std::vector<std::string>& names) {
  if (names.size() > kMaxDevices) {
    throw MakeError(ErrorCode::kResourceExhausted,
                    "devices has {} entries, and the limit is {} to a worker. Use more workers.",
                    names.size(), kMaxDevices);
  }
  std::set<int> seen;
  for (const std::string& name : names) {
    if (Parse(name).emulated != Parse(names.front()).emulated) {
      throw Error(ErrorCode::kInvalidArgument,
                  "devices has both real and emulated GPUs. Use one kind.");
    }
    if (!seen.insert(Parse(name).index).second) {
      throw MakeError(ErrorCode::kInvalidArgument, "devices has {} twice. Name each once.",
                      Quote(name));
    }
  }
}

void GpuSet::Open(const std::vector<std::string>& names, bool exclusive) {
  if (names.empty()) return;
  exclusive_ = exclusive;
  emulated_ = Parse(names.front()).emulated;
  platform_ = emulated_ ? OpenEmulated() : OpenCuda();
  for (const std::string& name : names) {
    named_.push_back(platform_->Open(Parse(name).index));
    if (!emulated_) cuda_.emplace(Parse(name).index, named_.back());
  }
}

Gpu* GpuSet::Find(const TensorView& tensor, std::size_t position) {
  if (tensor.device.kind == Device::Kind::kHost) {
    return emulated_ ? named_[position % named_.size()].get() : nullptr;
  }
  const std::scoped_lock lock(mu_);
  if (const auto found = cuda_.find(tensor.device.index); found != cuda_.end()) {
    return found->second.get();
  }
  if (exclusive_) {
    std::vector<std::string> names;
    for (const auto& gpu : named_) names.push_back(gpu->name());
    throw MakeError(ErrorCode::kInvalidArgument,
                    "a tensor is on {}, but this worker's devices are {}. Move it, or name all the "
                    "GPUs in devices when creating the store.",
                    DeviceName(tensor.device), fmt::join(names, ", "));
  }
  if (!platform_) platform_ = OpenCuda();
  std::shared_ptr<Gpu> gpu = platform_->Open(tensor.device.index);
  return cuda_.emplace(tensor.device.index, std::move(gpu)).first->second.get();
}

std::shared_ptr<Gpu> GpuSet::Share(const Gpu* found) {
  const std::scoped_lock lock(mu_);
  return emulated_ ? *std::ranges::find(named_, found, &std::shared_ptr<Gpu>::get)
                   : cuda_.at(found->device().index);
}

std::shared_ptr<const Fence> GpuSet::RecordFence(const Request& request) {
  auto fence = std::make_shared<Fence>();
  std::set<std::pair<Gpu*, void*>> seen;
  for (const Transfer& transfer : request.transfers) {
    for (const Tensors* tensors : {&transfer.gradients, &transfer.outs}) {
      for (std::size_t i = 0; i < tensors->size(); ++i) {
        const TensorView& tensor = (*tensors)[i];
        Gpu* const gpu = Find(tensor, i);
        if (gpu == nullptr || !seen.emplace(gpu, tensor.stream).second) continue;
        fence->Add(gpu, gpu->CallerStream(tensor.stream)->Record());
      }
    }
  }
  return fence;
}

void GpuSet::Read(const TensorView& tensor, std::size_t offset, void* to, std::size_t bytes) {
  Copy(tensor, to, Advance(tensor.data, offset), bytes);
}

void GpuSet::Write(const TensorView& tensor, std::size_t offset, const void* from,
                   std::size_t bytes) {
  Copy(tensor, Advance(tensor.data, offset), from, bytes);
}

void GpuSet::Copy(const TensorView& tensor, void* to, const void* from, std::size_t bytes) {
  if (bytes == 0) return;
  if (tensor.device.kind == Device::Kind::kHost) {
    std::memcpy(to, from, bytes);
    return;
  }
  const std::unique_ptr<Stream> stream = Find(tensor, 0)->CallerStream(tensor.stream);
  stream->Copy(to, from, bytes);
  stream->Synchronize();
}

}  // namespace gradkv
