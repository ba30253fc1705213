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
  pending_[work->number].assign(queues.begin(), queues.end());
  for (const std::shared_ptr<Queue>& queue : queues) {
    if (queue->empty()) Arrive(*work);
    queue->push_back(work);
  }
  return work;
}

void Timeline::Arrive(Work& work) {
  if (++work.arrived == work.queues) runnable_.insert(work.number);
}

void Timeline::Run(const Work* last) {
  const std::scoped_lock lock(mu_);
  const auto newest = [&] {
    if (last == nullptr) return runnable_.begin();
    return last->done ? runnable_.end() : runnable_.lower_bound(last->number);
  };
  for (auto next = newest(); next != runnable_.end();) {
    const auto queues = pending_.find(*next);
    const std::shared_ptr<Work> work = queues->second.front()->front();
    if (!work->attempt()) {
      ++next;
      continue;
    }
    work->attempt = nullptr;
    work->done = true;
    runnable_.erase(next);
    for (const std::shared_ptr<Queue>& queue : queues->second) {
      queue->pop_front();
      if (!queue->empty()) Arrive(*queue->front());
    }
    pending_.erase(queues);
    next = newest();
  }
}

}  // namespace gradkv::emulated
