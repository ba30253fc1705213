#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "client/backends/device/device_rows.h"
#include "client/backends/device/schedule.h"
#include "client/backends/host/session.h"

namespace gradkv {

// Lets one worker read rows that lie on the others' GPUs. It leaves an *errand* on its desk, and
// each of them copies its own runs into the asker's shared memory.
class Errands {
 public:
  Errands(Session& session, const Desks& desks, DeviceRows& rows, std::shared_ptr<Pool> pool)
      : session_(session), desks_(desks), rows_(rows), pool_(std::move(pool)) {}

  // On the caller's thread, once its own pushes of the key have ended.
  void Read(const RowRequest& request, const Rows& rows, std::size_t bytes, void* out);

  // For the exchange. `settled` says that every round scheduled so far has left this worker's GPUs,
  // and so every one that the asker has seen. False if nothing was served.
  bool Serve(const std::function<bool()>& settled);

 private:
  void Ask(const RowRequest& request, const Rows& rows, std::size_t bytes);
  std::vector<int> Awaited() const;

  Session& session_;
  const Desks& desks_;
  DeviceRows& rows_;
  const std::shared_ptr<Pool> pool_;
  std::atomic<bool> asking_ = false;  // A desk holds one errand, so threads take turns.
  Buffer block_;
};

}  // namespace gradkv
