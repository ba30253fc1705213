#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "client/backends/device/device_rows.h"
#include "client/backends/device/shm_schedule.h"
#include "client/runtime/session.h"

namespace gradkv {

// Lets one worker read rows that lie on the others' GPUs. It writes a request to its slot, and each
// of them copies its own runs into the asker's shared memory.
class RemoteReads {
 public:
  RemoteReads(Session& session, const Slots& slots, DeviceRows& rows, std::shared_ptr<Pool> pool)
      : session_(session), slots_(slots), rows_(rows), pool_(std::move(pool)) {}

  // On the caller's thread, once its own pushes of the key have ended.
  void Read(const RowRequest& request, const Rows& rows, std::size_t bytes, void* out);

  // For the exchange. `settled` says that every round scheduled so far has left this worker's GPUs,
  // and so every one that the asker has seen. False if nothing was served.
  bool Serve(const std::function<bool()>& settled);

 private:
  void Ask(const RowRequest& request, const Rows& rows, std::size_t bytes);
  std::vector<int> Awaited() const;

  Session& session_;
  const Slots& slots_;
  DeviceRows& rows_;
  const std::shared_ptr<Pool> pool_;
  std::atomic<bool> asking_ = false;  // A slot holds one read, so threads take turns.
  Buffer block_;
};

}  // namespace gradkv
