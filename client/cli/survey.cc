#include "client/cli/survey.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace gradkv::cli {
namespace {

using Job = v1::StatusReply::Job;
using Memory = v1::StatusReply::Memory;
using Wait = v1::StatusReply::Wait;

void Add(Memory& sum, const Memory& part) {
  sum.set_weights(sum.weights() + part.weights());
  sum.set_gradients(sum.gradients() + part.gradients());
  sum.set_optimizer_state(sum.optimizer_state() + part.optimizer_state());
  sum.set_staging(sum.staging() + part.staging());
  sum.set_cached(sum.cached() + part.cached());
  sum.set_total(sum.total() + part.total());
  sum.set_peak(sum.peak() + part.peak());
}

// A key that is cut across servers waits on each of them, but is one wait to the user.
void MergeWaits(Job& whole, const Job& part) {
  std::vector<Wait> waits(whole.waits().begin(), whole.waits().end());
  waits.insert(waits.end(), part.waits().begin(), part.waits().end());
  std::ranges::stable_sort(waits, std::greater(), &Wait::seconds);
  whole.clear_waits();
  for (const Wait& wait : waits) {
    const auto same = [&wait](const Wait& kept) {
      return kept.what() == wait.what() && std::ranges::equal(kept.missing(), wait.missing());
    };
    if (std::ranges::none_of(whole.waits(), same)) *whole.add_waits() = wait;
  }
}

void Add(Job& whole, const Job& part) {
  Add(*whole.mutable_memory(), part.memory());
  whole.set_received_bytes(whole.received_bytes() + part.received_bytes());
  whole.set_sent_bytes(whole.sent_bytes() + part.sent_bytes());
  whole.set_rounds(std::max(whole.rounds(), part.rounds()));
  whole.set_max_staleness(std::max(whole.max_staleness(), part.max_staleness()));
  whole.set_age_seconds(std::max(whole.age_seconds(), part.age_seconds()));
  if (whole.running() && !part.running()) {  // It has joined only once it has on every server.
    whole.set_running(false);
    *whole.mutable_workers() = part.workers();
  }
  if (part.min_workers() > 0 && part.server_index() == 0) {  // It alone knows the members.
    *whole.mutable_workers() = part.workers();
    *whole.mutable_changes() = part.changes();
    whole.set_departures(part.departures());
    whole.set_joins(part.joins());
  }
  MergeWaits(whole, part);
}

void Place(std::vector<WholeJob>& jobs, const Job& part, std::size_t server) {
  const auto whole = std::ranges::find_if(jobs, [&part](const WholeJob& known) {
    return part.attempt() != 0 && known.job.attempt() == part.attempt();
  });
  if (whole == jobs.end()) {
    jobs.push_back({part, {server}});
    return;
  }
  Add(whole->job, part);
  whole->servers.push_back(server);
}

}  // namespace

Survey Combine(std::vector<Answer> answers) {
  Survey survey;
  survey.servers = std::move(answers);
  std::vector<double> totals;
  for (std::size_t i = 0; i < survey.servers.size(); ++i) {
    const v1::StatusReply& status = survey.servers[i].status;
    Add(survey.memory, status.memory());
    survey.memory_limit += status.memory_limit();
    totals.push_back(static_cast<double>(status.memory().total()));
    for (const Job& job : status.jobs()) Place(survey.jobs, job, i);
  }
  survey.imbalance = FindImbalance(totals);
  return survey;
}

}  // namespace gradkv::cli
