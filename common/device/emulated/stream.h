#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "common/device/device.h"
#include "common/device/emulated/timeline.h"

namespace gradkv::emulated {

class EmulatedStream final : public Stream {
 public:
  explicit EmulatedStream(std::shared_ptr<Timeline> timeline) : timeline_(std::move(timeline)) {}

  void Copy(void* to, const void* from, std::size_t bytes) override;
  void Launch(const UpdateLaunch& launch) override;
  void Launch(const MoveLaunch& launch) override;
  std::shared_ptr<Event> Record() override;
  void Wait(const Event& event) override;

  const std::shared_ptr<Timeline::Queue>& queue() const { return queue_; }

 private:
  std::shared_ptr<Timeline::Work> Add(std::function<bool()> attempt) {
    return timeline_->Add({&queue_, 1}, std::move(attempt));
  }

  std::shared_ptr<Timeline> timeline_;
  std::shared_ptr<Timeline::Queue> queue_ = std::make_shared<Timeline::Queue>();
};

}  // namespace gradkv::emulated
