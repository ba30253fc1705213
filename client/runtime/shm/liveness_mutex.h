#pragma once

#include <pthread.h>

#include <atomic>
#include <cerrno>

namespace gradkv {

// Shows any process that maps it whether its holder has died, with no descriptor for each pair of
// them. It is a robust mutex, which the kernel marks when the thread that holds it ends. Nobody
// ever waits for it. All zeros is its first state.
class LivenessMutex {
 public:
  // One thread calls both, once. Without robust mutexes, as under qemu-user, it is never cut.
  void Hold() {
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    held_ = pthread_mutex_init(&mutex_, &kind) == 0 && pthread_mutex_lock(&mutex_) == 0;
    pthread_mutexattr_destroy(&kind);
  }

  void LetGo() {
    if (held_.exchange(false)) pthread_mutex_unlock(&mutex_);
  }

  // Only the first to ask after a death is told of it.
  bool HolderDied() {
    if (!held_) return false;
    const int result = pthread_mutex_trylock(&mutex_);
    if (result == EOWNERDEAD) pthread_mutex_consistent(&mutex_);
    if (result == EOWNERDEAD || result == 0) pthread_mutex_unlock(&mutex_);
    return result == EOWNERDEAD;
  }

 private:
  pthread_mutex_t mutex_;
  std::atomic<bool> held_;
};

}  // namespace gradkv
