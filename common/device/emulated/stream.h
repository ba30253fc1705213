#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "common/device/device.h"
#include "common/device/emulated/timeline.h"

namespace gradkv::emulated {

class EmulatedStream final : public Stream {
 public:
  // A caller's tensors are the host's, whose operators run at once. So must all on its stream.
  explicit EmulatedStream(std::shared_ptr<Timeline> timeline, bool is_callers = false)
      : timeline_(std::move(timeline)), is_callers_(is_callers) {}

  void Copy(void* to, const void* from, std::size_t bytes) override;
  void Launch(const UpdateLaunch& launch) override;
  void Launch(const MoveLaunch& launch) override;
  void Call(std::function<void()> work) override;
  std::shared_ptr<Event> Record() override;
  void Wait(const Event& event) override;

  const std::shared_ptr<Timeline::Queue>& queue() const { return queue_; }

 private:
  std::shared_ptr<Timeline::Work> Add(std::function<bool()> attempt) {
    return timeline_->Add({&queue_, 1}, std::move(attempt));
  }

  std::shared_ptr<Timeline> timeline_;
  bool is_callers_;
  std::shared_ptr<Timeline::Queue> queue_ = std::make_shared<Timeline::Queue>();
};

}  // namespace gradkv::emulated
