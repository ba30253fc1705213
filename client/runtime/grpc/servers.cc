#include "client/runtime/grpc/servers.h"

#include <spdlog/fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "client/runtime/grpc/settings.h"
#include "client/runtime/grpc/status.h"
#include "common/core/host_id.h"
#include "common/core/text.h"
#include "common/core/wait_timer.h"
#include "proto/contract.h"
#include "proto/convert.h"

namespace gradkv {
namespace {

using namespace std::chrono_literals;

// Long enough for a server that was started with its workers, and short enough for a typo.
constexpr std::chrono::seconds kReachWait = 30s;

// For the last message to arrive. Without it the server would take this worker for dead.
constexpr std::chrono::seconds kGoodbyeWait = 5s;
constexpr std::chrono::seconds kFailureWait = 1s;

// Between looks for ranks that wait on another server, and for that server's answer.
constexpr std::chrono::seconds kSearchEvery = 1s;

}  // namespace

// It holds the lock, apart from while it waits or asks about Ctrl-C.
class Servers::Join {
 public:
  Join(Servers& servers, const StoreOptions& options)
      : servers_(servers),
        streams_(servers.streams_),
        options_(options),
        host_(WantsHostSum(options, servers.endpoints_.front().in_worker()) ? HostId() : ""),
        store_(fmt::format("store {} of job {}", Quote(options.name), Quote(options.job))),
        timer_(options.timeout),
        lock_(servers.mu_) {}

  void Run() {
    for (int server = 0; server < servers_.size(); ++server) servers_.Connect(server);
    for (int server = 0; server < servers_.size(); ++server) Reach(server);
    SayHello(0, 0);
    while (AwaitWelcome(0).busy()) AskAgain();
    servers_.welcome_ = AwaitWelcome(0);
    CheckSource();
    for (int server = 1; server < servers_.size(); ++server) SayHello(server, server);
    for (int server = 1; server < servers_.size(); ++server) AwaitWelcome(server);
  }

 private:
  void Reach(int server) {
    ServerStream& stream = streams_[server];
    const Endpoint& endpoint = servers_.endpoints_[server];
    const std::string name = servers_.Name({&server, 1});
    std::optional<Error> last;
    while (!stream.greeting) {
      if (stream.end) {
        const Error cause = stream.end->failure.value_or(
            MakeError(ErrorCode::kUnavailable, "{} is not a gradkv-server.", name));
        if (!stream.end->may_come_later || endpoint.in_worker()) throw Error(cause);
        if (!last) Log().info("waiting for {}, which does not answer yet", name);
        last = cause;
        Reconnect(server);
      }
      Pause();
      if (!stream.greeting && (timer_.expired() || timer_.waited() >= reach_wait_)) {
        const Error cause = last.value_or(
            NoAnswerFrom(endpoint, fmt::format("in {:.0f} s", timer_.waited().count())));
        if (endpoint.in_worker()) throw Error(cause);  // It is known to have started.
        throw MakeError(cause.code(),
                        "{} If it starts late, raise GRADKV_JOIN_WAIT, which allows it {:g} s "
                        "within the timeout.",
                        cause.what(), reach_wait_.count());
      }
    }
    instances_.push_back(stream.greeting->instance());
    if (const auto first = std::ranges::find(instances_, instances_.back()) - instances_.begin();
        first != server) {
      throw MakeError(ErrorCode::kInvalidArgument,
                      "{} has one server twice, as {} and as {}. Name each once.",
                      NameServerList(options_), servers_.address(static_cast<int>(first)),
                      servers_.address(server));
    }
  }

  void Reconnect(int server) {
    const std::shared_ptr<ServerLink> old = streams_[server].link;
    lock_.unlock();
    old->Cut();
    std::this_thread::sleep_for(kWaitTick);
    lock_.lock();
    servers_.Connect(server);
  }

  // With `index` 0, the server looks for the job by its name.
  void SayHello(int server, int index) {
    v1::WorkerMessage message;
    v1::Hello& hello = *message.mutable_hello();
    hello.set_protocol(wire::kProtocol);
    hello.set_job(options_.job);
    hello.set_name(options_.name);
    hello.set_rank(options_.rank.value_or(0));
    hello.set_world_size(options_.world_size.value_or(1));
    for (int each = 0; each < servers_.size(); ++each) {
      v1::Hello::Server& listed = *hello.add_servers();
      listed.set_address(servers_.address(each));
      listed.set_instance(instances_[each]);
    }
    hello.set_server_index(index);
    hello.set_attempt(servers_.attempt());
    hello.set_mode(options_.mode);
    if (options_.staleness) hello.set_staleness(*options_.staleness);
    hello.set_min_workers(options_.min_workers.value_or(0));
    hello.set_host(host_);
    hello.set_compression(options_.compression);
    if (const std::optional<double> threshold = options_.compression_threshold) {
      hello.set_threshold(static_cast<float>(*threshold));
    }
    servers_.link(server).Send(message, {});
  }

  v1::Welcome AwaitWelcome(int server) {
    const ServerStream& stream = streams_[server];
    const std::string name = servers_.Name({&server, 1});
    const bool in_worker = servers_.endpoints_[server].in_worker();
    while (!stream.welcome) {
      const std::string missing = stream.absent.empty() ? "the ranks" : NameRanks(stream.absent);
      if (timer_.expired()) {
        throw MakeError(ErrorCode::kDeadlineExceeded,
                        "{} had not joined {} on {} after the timeout of {:g} s. Start all {} "
                        "ranks with the same job, name, colocate and servers, in the same order.{}",
                        missing, store_, name, options_.timeout.count(),
                        options_.world_size.value_or(1),
                        in_worker ? fmt::format(" {}", kHowToReachWorker) : "");
      }
      timer_.WarnNowAndThen([&] {
        return fmt::format("{} to join {} on {}{}", missing, store_, name,
                           server == 0 && !in_worker ? ", which every rank must list first," : "");
      });
      Pause();
      if (server == 0 && !stream.welcome) SearchForAbsent();
    }
    return *stream.welcome;
  }

  // Ranks that list another server first wait there, and neither server knows of the other. So the
  // lowest rank that waits here asks the rest in turn. If it finds them it joins there too: that
  // server then sees the lists differ, and fails the ranks on both with the one cause.
  void SearchForAbsent() {
    const int rank = options_.rank.value_or(0);
    const auto below = [rank](int other) { return other < rank; };
    if (servers_.size() == 1 || servers_.endpoints_[0].in_worker() ||
        timer_.waited() < next_search_ || std::ranges::count_if(streams_[0].absent, below) < rank) {
      return;
    }
    const int server = 1 + (searches_++ % (servers_.size() - 1));
    const bool found = HoldsAbsent(server);
    timer_.Tick();
    next_search_ = timer_.waited() + kSearchEvery;
    if (!found || streams_[0].welcome) return;
    SayHello(server, 0);
    while (timer_.waited() < next_search_) Pause();
    throw MakeError(ErrorCode::kFailedPrecondition,
                    "ranks disagree about {}: rank {} has server {} first, but others have {}. "
                    "List the same servers in the same order on every rank.",
                    store_, rank, servers_.address(0), servers_.address(server));
  }

  // Whether ranks that are missing here, and no others, are joining under this name there.
  bool HoldsAbsent(int server) {
    v1::StatusReply status;
    lock_.unlock();
    try {
      status = FetchStatus(servers_.endpoints_[server], kSearchEvery);
    } catch (const Error& error) {
      Log().debug("{}", error.what());  // Its link reports what is wrong with it.
    }
    lock_.lock();
    const auto absent = [this](const v1::StatusReply::Worker& worker) {
      return std::ranges::binary_search(streams_[0].absent, static_cast<int>(worker.rank()));
    };
    return std::ranges::any_of(status.jobs(), [&](const v1::StatusReply::Job& job) {
      return !job.running() && job.server_index() == 0 && job.job() == Printable(options_.job) &&
             job.name() == Printable(options_.name) && std::ranges::all_of(job.workers(), absent);
    });
  }

  // The name's holder may be an earlier attempt, whose end the server has yet to see.
  void AskAgain() {
    if (timer_.waited() + (4 * kWaitTick) >= std::min(options_.timeout, name_wait_)) {
      throw MakeError(ErrorCode::kAlreadyExists,
                      "{} is already running on server {}. Stop it, or give this job another name "
                      "with job= or GRADKV_JOB. If it is about to end, raise GRADKV_JOIN_WAIT, "
                      "which allows it {:g} s within the timeout.",
                      store_, servers_.address(0), name_wait_.count());
    }
    Pause();
    streams_[0].welcome.reset();
    SayHello(0, 0);
  }

  void CheckSource() const {
    const std::vector<int> ranks = servers_.source();
    if (std::ranges::count(ranks, options_.rank.value_or(0)) == 1 && ranks.front() >= 0 &&
        std::ranges::is_sorted(ranks) && ranks.back() < options_.world_size.value_or(1)) {
      return;
    }
    throw wire::FromServer(servers_.address(0), wire::Malformed("its Welcome has wrong ranks"));
  }

  void Pause() {
    if (!servers_.failure_) servers_.changed_.wait_for(lock_, kWaitTick);
    if (servers_.failure_) throw Error(*servers_.failure_);
    if (!timer_.Tick() || !options_.interrupted) return;
    lock_.unlock();
    const bool interrupted = options_.interrupted();
    lock_.lock();
    if (!interrupted) return;
    throw MakeError(ErrorCode::kCancelled, "rank {} was interrupted while joining {}.",
                    options_.rank.value_or(0), store_);
  }

  Servers& servers_;
  std::vector<ServerStream>& streams_;
  const StoreOptions& options_;
  const std::string host_;
  const std::string store_;
  const WaitTimer::Seconds reach_wait_ = WaitTimer::JoinWait(kReachWait);
  const WaitTimer::Seconds name_wait_ = WaitTimer::JoinWait(kBusyNameWait);
  WaitTimer timer_;
  WaitTimer::Seconds next_search_ = kSearchEvery;
  int searches_ = 0;
  std::vector<std::uint64_t> instances_;
  std::unique_lock<std::mutex> lock_;
};

Servers::Servers(const StoreOptions& options, std::vector<Endpoint> endpoints)
    : endpoints_(std::move(endpoints)), streams_(endpoints_.size()) {
  try {
    Join(*this, options).Run();
  } catch (const std::exception& problem) {
    Fail(AsError(problem));
    Leave();
    throw;
  }
}

void Servers::Connect(int server) {
  streams_[server].link =
      network_.Connect(endpoints_[server], {std::bind_front(&Servers::OnMessage, this, server),
                                            std::bind_front(&Servers::OnEnd, this, server)});
  streams_[server].end.reset();
}

std::string Servers::Name(std::span<const int> servers) const {
  std::vector<std::string> names;
  for (const int server : servers) names.push_back(address(server));
  return fmt::format("server{} {}", names.size() == 1 ? "" : "s", fmt::join(names, ", "));
}

void Servers::Listen(Listener listener) {
  const std::scoped_lock lock(mu_);
  if (failure_) listener.on_failure(*failure_);
  for (Early& early : std::exchange(early_, {})) {
    listener.on_message(early.server, std::move(early.message), std::move(early.payload));
  }
  listener_ = std::move(listener);
}

void Servers::OnMessage(int server, v1::ServerMessage message, wire::Payload payload) {
  const std::scoped_lock lock(mu_);
  if (leaving_) return;
  if (listener_) return listener_->on_message(server, std::move(message), std::move(payload));
  ServerStream& stream = streams_[server];
  if (stream.welcome && !stream.welcome->busy()) {
    early_.push_back({server, std::move(message), std::move(payload)});
  } else if (message.has_greeting()) {
    stream.greeting = message.greeting();
  } else if (message.has_welcome()) {
    stream.welcome = message.welcome();
  } else if (message.stalls().stalls_size() > 0) {
    const auto& missing = message.stalls().stalls(0).missing();
    stream.absent.assign(missing.begin(), missing.end());
  }
  changed_.notify_all();
}

void Servers::OnEnd(int server, const ServerLink::End& end) {
  const std::scoped_lock lock(mu_);
  streams_[server].end = end;
  changed_.notify_all();
  if (leaving_ || !streams_[server].greeting || (departed_ && !end.failure)) return;
  FailLocked(end.failure.value_or(
      wire::FromServer(address(server), wire::Malformed("it ended the stream unasked"))));
}

void Servers::Fail(const Error& cause) {
  const std::scoped_lock lock(mu_);
  FailLocked(cause);
}

void Servers::FailLocked(const Error& cause) {
  if (failure_) return;
  failure_ = cause;
  if (listener_) listener_->on_failure(cause);
  v1::WorkerMessage message;
  *message.mutable_failure() = wire::Encode(cause);
  for (const ServerStream& stream : streams_) {
    if (stream.link) stream.link->SendLast(message);
  }
}

std::optional<Error> Servers::failure() const {
  const std::scoped_lock lock(mu_);
  return failure_;
}

void Servers::Depart() {
  const std::scoped_lock lock(mu_);
  if (std::exchange(departed_, true)) return;
  v1::WorkerMessage goodbye;
  goodbye.mutable_goodbye()->set_stays(true);
  for (const ServerStream& stream : streams_) stream.link->Send(goodbye, {});
}

bool Servers::dismissed() const {
  const std::scoped_lock lock(mu_);
  return std::ranges::any_of(streams_, [](const ServerStream& stream) { return !!stream.end; });
}

void Servers::Leave() {
  std::unique_lock lock(mu_);
  if (!std::exchange(leaving_, true)) {
    listener_.reset();
    const auto deadline =
        std::chrono::steady_clock::now() + (failure_ ? kFailureWait : kGoodbyeWait);
    v1::WorkerMessage goodbye;
    goodbye.mutable_goodbye();
    // The first server hears last. It would otherwise count this rank out, and could call a
    // deadlock, while another still held results back for it.
    for (const std::span<ServerStream> streams :
         {std::span(streams_).subspan(1), std::span(streams_).first(1)}) {
      for (const ServerStream& stream : streams) {
        if (stream.link) stream.link->SendLast(goodbye);  // Nothing, if a failure went before.
      }
      const auto gone = [](const ServerStream& stream) { return stream.end || !stream.greeting; };
      changed_.wait_until(lock, deadline, [&] { return std::ranges::all_of(streams, gone); });
    }
  }
  lock.unlock();
  for (const ServerStream& stream : streams_) {
    if (stream.link) stream.link->Cut();
  }
}

}  // namespace gradkv
