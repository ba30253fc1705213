// gRPC's completion queue, with functions for tags.
//
// Both ends poll their own queues. gRPC 1.51's callback API would be shorter, but its threads
// sleep for 100 ms after each idle second, and a training step is often that long.
#pragma once

#include <grpcpp/completion_queue.h>

#include <functional>
#include <memory>
#include <utility>

namespace gradkv::wire {

using Completion = std::function<void(bool ok)>;

inline void* Then(Completion completion) { return new Completion(std::move(completion)); }

// Returns once the queue has been shut down and is empty.
inline void Serve(grpc::CompletionQueue& queue) {
  void* tag = nullptr;
  for (bool ok = false; queue.Next(&tag, &ok);) {
    const std::unique_ptr<Completion> completion(static_cast<Completion*>(tag));
    (*completion)(ok);
  }
}

}  // namespace gradkv::wire
