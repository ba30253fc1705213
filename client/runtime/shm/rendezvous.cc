#include "client/runtime/shm/rendezvous.h"

#include <poll.h>

#include <algorithm>
#include <string>
#include <thread>
#include <utility>

#include "common/core/error.h"
#include "common/core/limits.h"
#include "common/core/wait_timer.h"

namespace gradkv {
namespace {

using Kind = Message::Kind;

Message Failed(const Error& error) {
  return {.kind = Kind::kFailed, .code = error.code(), .text = {error.what()}};
}

Error FromPeer(const Message& message) { return {message.code, std::string(message.text.view())}; }

void AwaitInput(const std::vector<int>& fds) {
  std::vector<pollfd> polled;
  polled.reserve(fds.size());
  for (const int fd : fds) polled.push_back({.fd = fd, .events = POLLIN, .revents = 0});
  poll(polled.data(), polled.size(), static_cast<int>(kWaitTick.count()));
}

HostGroup NewGroup(std::size_t control_bytes) {
  HostGroup group;
  group.heap = SharedHeap::Create();
  group.control = group.heap->Locate(group.heap->Allocate(control_bytes), control_bytes);
  return group;
}

// One worker's attempt at the rendezvous. Rank 0 listens, and the others connect.
class Join {
 public:
  Join(const StoreOptions& options, std::string_view backend)
      : options_(options),
        backend_(backend),
        rank_(options.rank.value_or(0)),
        world_size_(options.world_size.value_or(1)),
        store_(fmt::format("store {} of job {}", Quote(options.name), Quote(options.job))),
        address_(options.job, options.name),
        timer_(options.timeout) {}

  HostGroup Run(std::size_t control_bytes) {
    for (std::chrono::milliseconds pause{1};; pause = std::min(2 * pause, kWaitTick / 4)) {
      if (rank_ == 0) {
        if (Listener listener(address_); listener) return Host(std::move(listener), control_bytes);
      }
      // A rank 0 that finds the name taken visits too, to learn who has it.
      if (Link link = address_.Connect()) {
        if (std::optional<HostGroup> group = Visit(std::move(link))) return std::move(*group);
      }
      KeepWaiting("rank 0");
      std::this_thread::sleep_for(pause);
    }
  }

 private:
  HostGroup Host(Listener listener, std::size_t control_bytes) {
    busy_ = false;
    workers_.resize(static_cast<std::size_t>(world_size_));
    try {
      HostGroup group = NewGroup(control_bytes);
      AwaitWorkers(listener);
      for (int rank = 1; rank < world_size_; ++rank) {
        workers_[rank].Send({.kind = Kind::kWelcome, .control = group.control},
                            group.heap->file().get());
      }
      group.listener = std::move(listener);
      group.links = std::move(workers_);
      return group;
    } catch (const Error& error) {
      Tell(workers_, Failed(error));
      Tell(strangers_, Failed(error));
      throw;
    }
  }

  static void Tell(const std::vector<Link>& links, const Message& message) {
    for (const Link& link : links) {
      if (link) link.Send(message);
    }
  }

  void AwaitWorkers(const Listener& listener) {
    for (std::vector<int> told;;) {
      while (Link link = listener.Accept()) strangers_.push_back(std::move(link));
      for (Link& stranger : strangers_) Greet(stranger);
      std::erase_if(strangers_, [](const Link& link) { return !link; });

      std::vector<int> missing;
      std::vector<int> fds = {listener.fd()};
      for (int rank = 1; rank < world_size_; ++rank) {
        if (workers_[rank]) {
          CheckStillThere(rank);
          fds.push_back(workers_[rank].fd());
        } else {
          missing.push_back(rank);
        }
      }
      if (missing.empty()) return;
      if (missing != told) Tell(workers_, {.kind = Kind::kWaiting, .text = {NameRanks(missing)}});
      told = missing;
      KeepWaiting(NameRanks(missing));
      for (const Link& stranger : strangers_) fds.push_back(stranger.fd());
      AwaitInput(fds);
    }
  }

  // Admits the stranger, or empties it, once it has spoken.
  void Greet(Link& stranger) {
    Message hello;
    const Link::Event event = stranger.Receive(hello);
    if (event == Link::Event::kClosed) stranger = {};
    if (event != Link::Event::kMessage) return;
    CheckProtocol(hello);
    if (hello.world_size != world_size_ || hello.text.view() != backend_) {
      throw MakeError(ErrorCode::kFailedPrecondition,
                      "ranks disagree about {}: rank 0 has backend {} and world size {}, but rank "
                      "{} has {} and {}. Create it alike on every rank, and give each job its own "
                      "name.",
                      store_, Quote(backend_), world_size_, hello.rank, Quote(hello.text.view()),
                      hello.world_size);
    }
    if (hello.rank <= 0 || hello.rank >= world_size_ || workers_[hello.rank]) {
      throw MakeError(ErrorCode::kAlreadyExists,
                      "two workers joined {} as rank {}. Give each worker its own rank, and each "
                      "job its own name with job= or GRADKV_JOB.",
                      store_, hello.rank);
    }
    workers_[hello.rank] = std::move(stranger);
  }

  void CheckStillThere(int rank) const {
    Message message;
    const Link::Event event = workers_[rank].Receive(message);
    if (event == Link::Event::kMessage) throw FromPeer(message);
    if (event == Link::Event::kClosed) throw Died(rank);
  }

  // Returns nothing if the host was an earlier attempt's, which may yet go.
  std::optional<HostGroup> Visit(Link host) {
    if (!host.PeerIsSameUser()) {
      throw MakeError(ErrorCode::kPermissionDenied,
                      "another user holds the socket of {}. Run every rank as one user, or choose "
                      "another job name.",
                      store_);
    }
    host.Send({.rank = rank_, .world_size = world_size_, .text = {backend_}});
    try {
      return AwaitWelcome(host);
    } catch (const Error& error) {
      host.Send(Failed(error));
      throw;
    }
  }

  std::optional<HostGroup> AwaitWelcome(Link& host) {
    for (std::string missing;;) {
      Message message;
      FileDescriptor memory;
      const Link::Event event = host.Receive(message, &memory);
      if (event == Link::Event::kClosed) {
        if (!missing.empty()) throw Died(0);
        return std::nullopt;
      }
      if (event == Link::Event::kNothing) {
        KeepWaiting(missing.empty() ? "rank 0" : missing);
        AwaitInput({host.fd()});
        continue;
      }
      CheckProtocol(message);
      busy_ = message.kind == Kind::kBusy;
      if (busy_) return std::nullopt;
      if (message.kind == Kind::kFailed) throw FromPeer(message);
      if (message.kind == Kind::kWelcome) return Enter(std::move(host), std::move(memory), message);
      missing = message.text.view();
    }
  }

  static HostGroup Enter(Link host, FileDescriptor memory, const Message& welcome) {
    if (!memory) {
      throw Error(ErrorCode::kResourceExhausted,
                  "could not receive the store's shared memory. Raise `ulimit -n`.");
    }
    HostGroup group;
    group.heap = std::make_shared<SharedHeap>(std::move(memory));
    group.control = welcome.control;
    group.links.push_back(std::move(host));
    return group;
  }

  void CheckProtocol(const Message& message) const {
    if (message.protocol == kProtocol) return;
    throw MakeError(ErrorCode::kFailedPrecondition,
                    "one rank of {} speaks gradkv's protocol {} and another speaks {}. Install the "
                    "same version for every rank.",
                    store_, kProtocol, message.protocol);
  }

  Error Died(int rank) const {
    return MakeError(ErrorCode::kUnavailable,
                     "rank {} died while the ranks were joining {}. See its log, and restart the "
                     "job.",
                     rank, store_);
  }

  void KeepWaiting(std::string_view missing) {
    if (!timer_.Tick()) return;
    if (options_.interrupted && options_.interrupted()) {
      throw MakeError(ErrorCode::kCancelled, "rank {} was interrupted while joining {}.", rank_,
                      store_);
    }
    if (busy_ && (timer_.expired() || timer_.waited() >= name_wait_)) {
      throw MakeError(ErrorCode::kAlreadyExists,
                      "{} is already running on this host. Stop it, or give this job another name "
                      "with job= or GRADKV_JOB. If it is about to end, raise GRADKV_JOIN_WAIT, "
                      "which allows it {:g} s within the timeout.",
                      store_, name_wait_.count());
    }
    if (timer_.expired()) {
      throw MakeError(
          ErrorCode::kDeadlineExceeded,
          "{} had not joined {} after the timeout of {:g} s. Start all {} ranks on this "
          "host, as one user, with the same job and name. Ranks in separate containers "
          "need GRADKV_SOCKET_DIR set to a folder that they share.",
          missing, store_, options_.timeout.count(), world_size_);
    }
    timer_.WarnNowAndThen([&] { return fmt::format("{} to join {}", missing, store_); });
  }

  const StoreOptions& options_;
  const std::string_view backend_;
  const int rank_;
  const int world_size_;
  const std::string store_;
  const Address address_;
  const WaitTimer::Seconds name_wait_ = WaitTimer::JoinWait(kBusyNameWait);
  WaitTimer timer_;
  bool busy_ = false;
  std::vector<Link> workers_;    // By rank.
  std::vector<Link> strangers_;  // Connected, and silent so far.
};

}  // namespace

HostGroup Rendezvous(const StoreOptions& options, std::string_view backend,
                     std::size_t control_bytes) {
  if (options.world_size == 1) return NewGroup(control_bytes);
  return Join(options, backend).Run(control_bytes);
}

}  // namespace gradkv
