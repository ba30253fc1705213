#pragma once

#include <cstdint>

namespace grpc {
class ChannelArguments;
}

namespace gradkv {

// Keeps track of the sockets that gRPC opens for one channel, for two things that it cannot do.
//
// A forked child, such as a DataLoader's, closes them. Otherwise it would hide this worker's death
// from the server until the keepalive ran out.
//
// And they can be cut. Cancelling a call does not end a write to a frozen server, and that write
// holds the caller's tensors.
class ChannelSockets {
 public:
  ChannelSockets();
  ChannelSockets(const ChannelSockets&) = delete;
  ChannelSockets& operator=(const ChannelSockets&) = delete;
  ~ChannelSockets();

  void Watch(grpc::ChannelArguments& arguments) const;
  void Cut() const;

 private:
  const std::uint64_t id_;
};

}  // namespace gradkv
