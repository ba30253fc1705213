#include "client/runtime/shm/socket.h"

#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstring>
#include <system_error>

#include "common/core/error.h"
#include "common/core/hash.h"
#include "common/core/text.h"

namespace gradkv {
namespace {

FileDescriptor NewSocket() {
  FileDescriptor made = FileDescriptor::Open(
      [] { return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0); });
  if (!made) throw SystemError("open a Unix socket");
  return made;
}

// A message, and room for one descriptor beside it.
struct Envelope {
  explicit Envelope(const Message& message)
      : part{const_cast<Message*>(&message), sizeof(message)} {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
  }

  void AddRoomForFile() {
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  iovec part;
  msghdr header = {};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control = {};
};

}  // namespace

bool Link::PeerIsSameUser() const {
  ucred peer = {};
  socklen_t size = sizeof(peer);
  return getsockopt(fd(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

bool Link::Send(const Message& message, int attached_file) const {
  Envelope envelope(message);
  if (attached_file >= 0) {
    envelope.AddRoomForFile();
    cmsghdr* const rights = CMSG_FIRSTHDR(&envelope.header);
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), &attached_file, sizeof(int));
  }
  return sendmsg(fd(), &envelope.header, MSG_NOSIGNAL) > 0;
}

Link::Event Link::Receive(Message& message, FileDescriptor* attached_file) const {
  message = {};
  Envelope envelope(message);
  envelope.AddRoomForFile();
  ssize_t received = 0;
  int cause = 0;
  FileDescriptor file = FileDescriptor::Open([&] {
    // A peer that closed with our message unread shows as one reset, ahead of what it had sent.
    do {
      received = recvmsg(fd(), &envelope.header, MSG_CMSG_CLOEXEC);
    } while (received < 0 && errno == ECONNRESET);
    cause = errno;
    const cmsghdr* const rights = received > 0 ? CMSG_FIRSTHDR(&envelope.header) : nullptr;
    int number = -1;
    if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS &&
        rights->cmsg_len == CMSG_LEN(sizeof(int))) {
      std::memcpy(&number, CMSG_DATA(rights), sizeof(int));
    }
    return number;
  });
  if (attached_file != nullptr) *attached_file = std::move(file);
  if (received > 0) return Event::kMessage;
  return received < 0 && (cause == EAGAIN || cause == EINTR) ? Event::kNothing : Event::kClosed;
}

Address::Address(std::string_view job, std::string_view name) {
  const std::string leaf =
      "gradkv-" + HashName(fmt::format("{} {} {}{}", geteuid(), job.size(), job, name));
  const std::optional<std::string> folder = GetEnv("GRADKV_SOCKET_DIR");
  const std::string path = folder ? *folder + "/" + leaf : '\0' + leaf;
  if (path.size() >= sizeof(address_.sun_path)) {
    throw MakeError(ErrorCode::kInvalidArgument,
                    "GRADKV_SOCKET_DIR is too long for a socket. Use a path of at most {} bytes.",
                    sizeof(address_.sun_path) - leaf.size() - 2);
  }
  if (folder && access(folder->c_str(), W_OK | X_OK) != 0) {
    throw MakeError(ErrorCode::kInvalidArgument,
                    "GRADKV_SOCKET_DIR is {}: {}. Name a folder that every rank can write to.",
                    Quote(*folder), std::generic_category().message(errno));
  }
  address_.sun_family = AF_UNIX;
  path.copy(address_.sun_path, path.size());
  size_ = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + path.size());
}

Link Address::Connect() const {
  FileDescriptor socket = NewSocket();
  if (connect(socket.get(), raw(), size_) == 0) return Link(std::move(socket));
  if (errno == ECONNREFUSED || errno == ENOENT || errno == EAGAIN) return {};
  throw SystemError("connect to rank 0");
}

Listener::Listener(const Address& address) {
  FileDescriptor socket = NewSocket();
  const auto bound = [&] { return bind(socket.get(), address.raw(), address.size_) == 0; };
  if (!bound()) {
    if (errno != EADDRINUSE) throw SystemError("take the store's name");
    if (!address.is_file() || address.Connect()) return;
    unlink(address.address_.sun_path);  // A killed rank 0 left it behind.
    if (!bound()) return;
  }
  if (listen(socket.get(), SOMAXCONN) != 0) throw SystemError("listen for the other ranks");
  socket_ = std::move(socket);
  file_ = address.address_.sun_path;
}

Listener& Listener::operator=(Listener&& other) noexcept {
  Close();
  socket_ = std::move(other.socket_);
  file_ = std::move(other.file_);
  return *this;
}

void Listener::Close() noexcept {
  if (socket_ && !file_.empty()) unlink(file_.c_str());
  socket_.Close();
}

Link Listener::Accept() const {
  while (true) {
    Link link(FileDescriptor::Open(
        [this] { return accept4(fd(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK); }));
    if (!link && (errno == EMFILE || errno == ENFILE)) throw SystemError("accept another rank");
    if (!link || link.PeerIsSameUser()) return link;
  }
}

}  // namespace gradkv
