#pragma once

#include <cstdint>
#include <functional>

namespace gradkv {

// Keeps track of the sockets that gRPC opens for one channel or server, for what gRPC cannot do to
// them.
//
// A forked child, such as a DataLoader's, closes them. Otherwise it would hide this worker's death
// from the server until the keepalive ran out.
class ChannelSockets {
 public:
  ChannelSockets();
  ChannelSockets(const ChannelSockets&) = delete;
  ChannelSockets& operator=(const ChannelSockets&) = delete;
  ~ChannelSockets();

  // To be called with each socket as it opens. It may outlive this.
  std::function<void(int)> Watcher() const;

  // Cancelling a call does not end a write to a frozen server, which holds the caller's tensors.
  void Cut() const;

  // What the kernel takes beyond what is on the wire. That much is out of a scheduler's hands.
  void LimitUnsent(int bytes) const;

 private:
  void ForEach(const std::function<void(int)>& act) const;

  const std::uint64_t id_;
};

}  // namespace gradkv
