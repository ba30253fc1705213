// gRPC's completion queue, with functions for tags.
//
// Both ends poll their own queues. gRPC 1.51's callback API would be shorter, but its threads
// sleep for 100 ms after each idle second, and a training step is often that long.
#pragma once

#include <grpcpp/completion_queue.h>

#include <atomic>
#include <functional>
#include <memory>
#include <utility>

namespace gradkv::wire {

using Completion = std::function<void(bool ok)>;

// gRPC orders a completion after its Then, but ThreadSanitizer cannot see into a system's gRPC. It
// can see `handed_over`.
struct Tag {
  Completion completion;
  std::atomic<bool> handed_over = false;
};

inline void* Then(Completion completion) {
  auto* const tag = new Tag{std::move(completion)};
  tag->handed_over.store(true, std::memory_order_release);
  return tag;
}

// Returns once the queue has been shut down and is empty.
inline void Serve(grpc::CompletionQueue& queue) {
  void* tag = nullptr;
  for (bool ok = false; queue.Next(&tag, &ok);) {
    const std::unique_ptr<Tag> finished(static_cast<Tag*>(tag));
    if (finished->handed_over.load(std::memory_order_acquire)) finished->completion(ok);
  }
}

}  // namespace gradkv::wire
