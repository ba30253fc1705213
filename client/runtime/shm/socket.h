// The Unix socket on which the workers of one host join. It carries a few messages and the shared
// memory's descriptor. After that it only has to close when a worker dies.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "common/core/file_descriptor.h"
#include "common/core/fixed_text.h"
#include "gradkv/error.h"

namespace gradkv {

// Covers the messages, the layout of shared memory and the update rules.
inline constexpr std::uint32_t kProtocol = 2;

struct Message {
  enum class Kind : std::uint8_t {
    kHello,    // To rank 0. `text` is the backend's name.
    kWaiting,  // From rank 0. `text` names the ranks that have not come.
    kWelcome,  // From rank 0, with the shared memory.
    kBusy,     // From rank 0: the name belongs to a store that is running.
    kFailed,   // Either way. `code` and `text` say why the join is off.
  };

  std::uint32_t protocol = kProtocol;  // First in every version.
  Kind kind = Kind::kHello;
  int rank = 0;
  int world_size = 0;
  std::uint64_t control = 0;
  ErrorCode code = ErrorCode::kInternal;
  FixedText<2048> text = {};
};

// One end of a connection. No call blocks.
class Link {
 public:
  enum class Event : std::uint8_t { kNothing, kMessage, kClosed };

  Link() = default;
  explicit Link(FileDescriptor socket) : socket_(std::move(socket)) {}

  int fd() const { return socket_.get(); }
  explicit operator bool() const { return static_cast<bool>(socket_); }

  bool PeerIsSameUser() const;

  // False if the peer has gone, or is not reading.
  bool Send(const Message& message, int attached_file = -1) const;
  Event Receive(Message& message, FileDescriptor* attached_file = nullptr) const;

 private:
  FileDescriptor socket_;
};

// Where a store's workers join: an abstract socket, which vanishes with its holder, or a file in
// GRADKV_SOCKET_DIR. Its name is a hash, so any job name fits and none becomes a path.
class Address {
 public:
  Address(std::string_view job, std::string_view name);

  Link Connect() const;  // Empty if nobody listens.

 private:
  friend class Listener;

  const sockaddr* raw() const { return reinterpret_cast<const sockaddr*>(&address_); }
  bool is_file() const { return address_.sun_path[0] != '\0'; }

  sockaddr_un address_ = {};
  socklen_t size_ = 0;
};

// Holds a store's name for as long as it lives.
class Listener {
 public:
  Listener() = default;
  explicit Listener(const Address& address);  // Empty if another process holds the name.
  Listener(Listener&&) = default;
  Listener& operator=(Listener&& other) noexcept;
  ~Listener() { Close(); }

  int fd() const { return socket_.get(); }
  explicit operator bool() const { return static_cast<bool>(socket_); }

  Link Accept() const;  // Empty if nobody is waiting. Turns other users away.

 private:
  void Close() noexcept;

  FileDescriptor socket_;
  std::string file_;
};

}  // namespace gradkv
