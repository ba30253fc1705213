#pragma once

#include <pthread.h>

#include <future>
#include <system_error>
#include <thread>
#include <utility>

#include "common/core/error.h"

namespace gradkv {

inline constexpr const char* kThreadName = "gradkv-thread";

template <typename Body>
std::jthread StartThread(Body body) {
  try {
    std::jthread thread(std::move(body));
    pthread_setname_np(thread.native_handle(), kThreadName);
    return thread;
  } catch (const std::system_error& error) {
    throw MakeError(ErrorCode::kResourceExhausted,
                    "could not start a thread: {}. Raise `ulimit -u` and `ulimit -v`, or the "
                    "container's limit on processes.",
                    error.code().message());
  }
}

// For a library's call that starts threads and gives them no name. They inherit this one's.
template <typename Body>
auto CallOnOwnThread(Body body) {
  std::packaged_task task(std::move(body));
  StartThread([&task] {
    pthread_setname_np(pthread_self(), kThreadName);
    task();
  }).join();
  return task.get_future().get();
}

// Whether the process has a thread besides this one, apart from gradkv's, gRPC's and CUDA's.
bool HasOtherThreads();

// One turn of a spin. Yielding instead would give a whole time slice to any busy process.
inline void Relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace gradkv
