#pragma once

#include <sched.h>

#include <string_view>

namespace gradkv {

// Keeps this thread on some cores for a while. Threads that it starts meanwhile stay there, and
// pages that it touches first come from their NUMA node.
class OnCores {
 public:
  // `list` is as Linux writes it: "0-15,32-47". Cores that the thread may not use are left out, and
  // if that leaves none, nothing changes.
  explicit OnCores(std::string_view list);
  OnCores(const OnCores&) = delete;
  OnCores& operator=(const OnCores&) = delete;
  ~OnCores();

 private:
  cpu_set_t before_ = {};
  bool moved_ = false;
};

}  // namespace gradkv
