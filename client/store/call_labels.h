// How a trace describes a call. `gradkv trace` finds steps by these names and keys.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <vector>

#include "gradkv/backend.h"

namespace gradkv {

inline const char* CallLabel(Request::Kind kind, const CallOptions& options) {
  const bool async = kind == Request::Kind::kPushPullAsync;
  if (options.stage == Stage::kReduce) return "reduce";
  if (options.training_step) return async ? "training_step_async" : "training_step";
  if (kind == Request::Kind::kPush) return "push";
  if (kind == Request::Kind::kPull) return "pull";
  return async ? "pushpull_async" : "pushpull";
}

// It stands for all the keys of a call, whatever their order.
inline std::string LeastKey(const std::vector<Entry>& entries) {
  const auto name = [](const Entry& entry) -> const std::string& { return entry.key.name(); };
  return entries.empty() ? "" : name(*std::ranges::min_element(entries, {}, name));
}

inline std::size_t BytesOf(const Tensors& tensors) {
  return tensors.empty() ? 0 : tensors.front().bytes();
}

inline std::size_t BytesOf(const Request& request) {
  std::size_t bytes = 0;
  for (const Transfer& transfer : request.transfers) {
    bytes += BytesOf(transfer.outs.empty() ? transfer.gradients : transfer.outs);
  }
  return bytes;
}

}  // namespace gradkv
