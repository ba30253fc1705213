#include "client/backends/host/collectives.h"

#include <algorithm>

#include "common/core/error.h"
#include "common/core/verdict.h"

namespace gradkv {
namespace {

using Part = Collectives::Part;

// Cuts the blocks into windows, so that many small tensors cost one meeting.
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

std::uint64_t Collectives::Meet(std::string_view call, std::string_view message) {
  Peers& peers = session_.peers();
  const std::uint64_t number = ++meetings_;
  try {
    peers.Publish(number, call, message);
  } catch (const Error& error) {
    session_.Fail(error);
  }
  const auto stalls = [&] {
    Stall stall = peers.ExplainUnpublished(number);
    stall.what = call;
    return std::vector{stall};
  };
  session_.Wait({[&] { return peers.AllPublished(number); }, stalls});
  return number;
}

std::vector<std::string> Collectives::AllGather(std::string_view call, std::string_view message) {
  const std::uint64_t number = Meet(call, message);
  const Peers& peers = session_.peers();
  std::vector<std::string> messages;
  messages.reserve(static_cast<std::size_t>(peers.size()));
  for (int rank = 0; rank < peers.size(); ++rank) messages.emplace_back(peers.Read(rank, number));
  return messages;
}

std::vector<std::string> Collectives::Agree(std::string_view call,
                                            const std::function<std::string()>& attempt) {
  if (session_.peers().size() == 1) return {attempt()};
  std::vector<std::string> results;
  for (const std::string& message : AllGather(call, Verdict::Of(attempt).Encode())) {
    const auto [error, text] = Verdict::Decode(message);
    if (error) throw MakeError(*error, "{} on rank {}: {}", call, results.size(), text);
    results.push_back(text);
  }
  return results;
}

void Collectives::Broadcast(std::string_view call, std::span<const std::size_t> sizes,
                            const std::function<void(const Part&, void*)>& read,
                            const std::function<void(const Part&, const void*)>& write) try {
  const Peers& peers = session_.peers();
  std::string window;
  for (const std::vector<Part>& parts : Windows(sizes, peers.best_message_bytes())) {
    window.clear();
    for (std::size_t i = 0; peers.rank() == 0 && i < parts.size(); ++i) {
      window.resize(window.size() + parts[i].size);
      read(parts[i], window.data() + window.size() - parts[i].size);
    }
    const char* next = peers.Read(0, Meet(call, window)).data();
    for (const Part& part : parts) {
      write(part, next);
      next += part.size;
    }
  }
} catch (const Error& error) {
  session_.Fail(error);  // The others are in the middle of it.
}

}  // namespace gradkv
