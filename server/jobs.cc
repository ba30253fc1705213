#include "server/jobs.h"

#include <malloc.h>

#include <algorithm>
#include <random>
#include <utility>

#include "common/core/text.h"
#include "proto/contract.h"

namespace gradkv::server {
namespace {

constexpr std::size_t kFailuresKept = 32;

std::uint64_t NewId() {
  std::random_device random;
  return std::uniform_int_distribution<std::uint64_t>(1)(random);
}

// A lone worker joins nobody, so its name need not be free.
bool IsFor(const v1::Hello& hello, const Attempt& attempt) {
  const v1::Hello& terms = attempt.terms();
  if (hello.server_index() != terms.server_index()) return false;
  if (hello.server_index() > 0) return hello.attempt() == attempt.id();
  return hello.world_size() > 1 && terms.world_size() > 1 && hello.job() == terms.job() &&
         hello.name() == terms.name();
}

void AddUsage(const MemoryUsage& usage, v1::StatusReply::Memory& sum) {
  sum.set_weights(sum.weights() + usage.weights);
  sum.set_optimizer_state(sum.optimizer_state() + usage.optimizer_state);
  sum.set_staging(sum.staging() + usage.staging);
  sum.set_total(sum.total() + usage.total);
  sum.set_peak(usage.peak);
}

void AddTraffic(const v1::StatusReply::Job& job, v1::StatusReply& sum) {
  sum.set_received_bytes(sum.received_bytes() + job.received_bytes());
  sum.set_sent_bytes(sum.sent_bytes() + job.sent_bytes());
}

}  // namespace

Jobs::Jobs(std::size_t memory_limit, int max_jobs, bool in_worker)
    : instance_(NewId()),
      budget_(std::make_shared<Budget>(memory_limit)),
      max_jobs_(static_cast<std::size_t>(max_jobs)),
      in_worker_(in_worker) {}

std::shared_ptr<Attempt> Jobs::Join(const v1::Hello& hello, const std::shared_ptr<Peer>& peer) {
  Membership::Check(hello);
  const std::scoped_lock lock(mu_);
  if (stopped_) throw Error(ErrorCode::kUnavailable, "it is shutting down. Start it again.");
  for (const std::shared_ptr<Attempt>& attempt : attempts_) {
    if (!IsFor(hello, *attempt)) continue;
    const Attempt::Admission admission = attempt->Join(hello, peer);
    if (admission == Attempt::Admission::kAdmitted) return attempt;
    if (admission == Attempt::Admission::kRunning) return nullptr;
  }
  Sweep();
  if (attempts_.size() >= max_jobs_) {
    throw MakeError(ErrorCode::kResourceExhausted,
                    "it already serves {} job{}, which is its --max-jobs. Wait for one to end, or "
                    "raise that limit.",
                    max_jobs_, max_jobs_ == 1 ? "" : "s");
  }
  const auto attempt = std::make_shared<Attempt>(
      hello.server_index() == 0 ? NewId() : hello.attempt(), hello, budget_, in_worker_);
  attempts_.push_back(attempt);
  pools_.push_back(attempt->pool());
  attempt->Join(hello, peer);
  return attempt;
}

void Jobs::Sweep() {
  std::erase_if(attempts_, [this](const std::shared_ptr<Attempt>& attempt) {
    if (!attempt->over()) return false;
    const v1::StatusReply::Job job = attempt->Describe();
    AddTraffic(job, totals_);
    const std::optional<Error> failure = attempt->failure();
    if (!failure) {
      totals_.set_jobs_finished(totals_.jobs_finished() + 1);
      return true;
    }
    totals_.set_jobs_failed(totals_.jobs_failed() + 1);
    if (failed_.size() == kFailuresKept) failed_.pop_front();
    v1::StatusReply::FailedJob& kept = failed_.emplace_back(Failed{{}, Clock::now()}).job;
    kept.set_job(job.job());
    kept.set_name(job.name());
    kept.set_attempt(job.attempt());
    kept.set_code(std::string(ErrorCodeName(failure->code())));
    kept.set_message(Printable(failure->what()));
    return true;
  });
  pool_gone_ |= std::erase_if(pools_, [](const auto& pool) { return pool.expired(); }) > 0;
}

std::vector<std::shared_ptr<Attempt>> Jobs::Live() {
  const std::scoped_lock lock(mu_);
  Sweep();
  return attempts_;
}

std::shared_ptr<Attempt> Jobs::Find(std::uint64_t id) {
  const std::vector<std::shared_ptr<Attempt>> live = Live();
  const auto found = std::ranges::find(live, id, &Attempt::id);
  return found == live.end() ? nullptr : *found;
}

void Jobs::Tick() {
  for (const std::shared_ptr<Attempt>& attempt : Live()) attempt->AnnounceStalls();
  std::unique_lock lock(mu_);
  if (!std::exchange(pool_gone_, false)) return;
  lock.unlock();
  malloc_trim(0);  // Chunks are small enough for malloc to keep them otherwise.
}

void Jobs::Stop() {
  const std::scoped_lock lock(mu_);
  stopped_ = true;
  for (const std::shared_ptr<Attempt>& attempt : attempts_) attempt->Stop();
}

v1::StatusReply Jobs::Status() {
  using Seconds = std::chrono::duration<double>;
  std::unique_lock lock(mu_);
  Sweep();
  v1::StatusReply status = totals_;
  status.set_version(GRADKV_VERSION);
  status.set_protocol(wire::kProtocol);
  status.set_instance(instance_);
  status.set_uptime_seconds(Seconds(Clock::now() - started_).count());
  status.set_memory_limit(budget_->limit());
  for (const std::weak_ptr<Pool>& held : pools_) {
    if (const auto pool = held.lock()) AddUsage(pool->Usage(), *status.mutable_memory());
  }
  status.mutable_memory()->set_peak(budget_->peak());
  for (const auto& [job, when] : failed_) {
    (*status.add_failures() = job).set_seconds_ago(Seconds(Clock::now() - when).count());
  }
  const std::vector<std::shared_ptr<Attempt>> attempts = attempts_;
  lock.unlock();  // A large job takes a while to describe, and others may be joining.
  for (const std::shared_ptr<Attempt>& attempt : attempts) {
    v1::StatusReply::Job& job = *status.add_jobs() = attempt->Describe();
    AddUsage(attempt->pool()->Usage(), *job.mutable_memory());
    AddTraffic(job, status);
  }
  return status;
}

}  // namespace gradkv::server
