#include "client/runtime/collectives.h"

#include <algorithm>

#include "common/core/rank_result.h"

namespace gradkv {
namespace {

using Part = Collectives::Part;

// Cuts the blocks into windows, so that many small tensors cost one gather.
std::vector<std::vector<Part>> Windows(std::span<const std::size_t> sizes,
                                       std::size_t window_bytes) {
  std::vector<std::vector<Part>> windows;
  std::size_t room = 0;
  for (std::size_t block = 0; block < sizes.size(); ++block) {
    const std::size_t bytes = sizes[block];
    for (std::size_t offset = 0; offset < bytes;) {
      if (room == 0) {
        windows.emplace_back();
        room = window_bytes;
      }
      const std::size_t size = std::min(room, bytes - offset);
      windows.back().push_back({block, offset, size});
      offset += size;
      room -= size;
    }
  }
  return windows;
}

}  // namespace

std::uint64_t Collectives::Gather(std::string_view call, std::string_view message) {
  const std::uint64_t number = ++gathers_;
  try {
    coordinator_.Publish(number, call, message);
  } catch (const Error& error) {
    session_.Fail(error);
  }
  const auto stalls = [&] {
    Stall stall = coordinator_.ExplainUnpublished(number);
    stall.what = call;
    return std::vector{stall};
  };
  session_.Wait({[&] { return coordinator_.AllPublished(number); }, stalls});
  return number;
}

std::vector<std::string> Collectives::AllGather(std::string_view call, std::string_view message) {
  const std::uint64_t number = Gather(call, message);
  std::vector<std::string> messages;
  messages.reserve(static_cast<std::size_t>(coordinator_.size()));
  for (int rank = 0; rank < coordinator_.size(); ++rank)
    messages.emplace_back(coordinator_.Read(rank, number));
  return messages;
}

std::vector<std::string> Collectives::Agree(std::string_view call,
                                            const std::function<std::string()>& attempt) {
  if (coordinator_.size() == 1) return {attempt()};
  std::vector<std::string> results;
  for (const std::string& message : AllGather(call, TryForAll(attempt))) {
    results.push_back(DecodeResult(message, fmt::format("{} on rank {}", call, results.size())));
  }
  return results;
}

void Collectives::Broadcast(std::string_view call, std::span<const std::size_t> sizes,
                            const std::function<void(const Part&, void*)>& read,
                            const std::function<void(const Part&, const void*)>& write) try {
  const auto windows = Windows(sizes, coordinator_.best_message_bytes());
  std::string window;
  for (std::size_t done = 0; done < windows.size();) {
    const std::vector<Part>& parts = windows[done++];
    const int leader = coordinator_.leader();
    window.clear();
    for (std::size_t i = 0; coordinator_.rank() == leader && i < parts.size(); ++i) {
      window.resize(window.size() + parts[i].size);
      read(parts[i], window.data() + window.size() - parts[i].size);
    }
    const char* next = coordinator_.Read(0, Gather(call, window)).data();
    if (coordinator_.leader() != leader) {
      done = 0;
      continue;
    }
    for (const Part& part : parts) {
      write(part, next);
      next += part.size;
    }
  }
} catch (const Error& error) {
  session_.Fail(error);  // The others are in the middle of it.
}

}  // namespace gradkv
