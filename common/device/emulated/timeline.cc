#include "common/device/emulated/timeline.h"

#include <utility>

namespace gradkv::emulated {

std::shared_ptr<Timeline::Work> Timeline::Add(std::span<const std::shared_ptr<Queue>> queues,
                                              std::function<bool()> attempt) {
  auto work = std::make_shared<Work>();
  work->attempt = std::move(attempt);
  work->queues = queues.size();
  const std::scoped_lock lock(mu_);
  work->number = added_++;
  for (const std::shared_ptr<Queue>& queue : queues) {
    if (queue->empty()) {
      busy_.push_back(queue);
      ++work->arrived;
    }
    queue->push_back(work);
  }
  return work;
}

std::shared_ptr<Timeline::Work> Timeline::Newest(std::uint64_t below) const {
  std::shared_ptr<Work> newest;
  for (const std::shared_ptr<Queue>& queue : busy_) {
    const std::shared_ptr<Work>& work = queue->front();
    if (work->arrived < work->queues || work->number >= below) continue;
    if (!newest || work->number > newest->number) newest = work;
  }
  return newest;
}

void Timeline::Run() {
  const std::scoped_lock lock(mu_);
  for (std::uint64_t below = added_; const std::shared_ptr<Work> work = Newest(below);) {
    if (!work->attempt()) {
      below = work->number;
      continue;
    }
    work->attempt = nullptr;
    work->done = true;
    for (const std::shared_ptr<Queue>& queue : busy_) {
      if (queue->front() != work) continue;
      queue->pop_front();
      if (!queue->empty()) ++queue->front()->arrived;
    }
    busy_.remove_if([](const std::shared_ptr<Queue>& queue) { return queue->empty(); });
    below = added_;
  }
}

}  // namespace gradkv::emulated
