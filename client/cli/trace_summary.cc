#include "client/cli/trace_summary.h"

#include <algorithm>
#include <limits>
#include <map>
#include <string_view>
#include <tuple>
#include <utility>

#include "common/core/error.h"

namespace gradkv::cli {
namespace {

constexpr auto kWait = static_cast<std::size_t>(trace::Kind::kWait);
constexpr auto kPoll = static_cast<std::size_t>(trace::Kind::kPoll);

// The start of the first step, then the end of each. Empty if there is none.
using Bounds = std::vector<std::int64_t>;

double Share(std::int64_t part, std::int64_t whole) {
  return whole > 0 ? static_cast<double>(part) / static_cast<double>(whole) : 0;
}

bool Sums(const TracedCall& call) { return call.name.starts_with("push") || call.name == "reduce"; }

bool Pushes(const TracedCall& call) { return Sums(call) || call.name.starts_with("training_step"); }

// Of the keys that were pushed repeatedly, the one with the largest call; then the latest.
std::string_view HeaviestKey(const std::vector<TracedCall>& calls) {
  std::map<std::string_view, std::tuple<bool, double, std::int64_t>> weights;
  for (const TracedCall& call : calls) {
    if (!Sums(call)) continue;
    const auto [entry, first] = weights.try_emplace(call.key);
    auto& [repeats, bytes, last_us] = entry->second;
    repeats = !first;
    bytes = std::max(bytes, call.bytes);
    last_us = std::max(last_us, call.end_us);
  }
  const auto heaviest =
      std::ranges::max_element(weights, {}, [](const auto& entry) { return entry.second; });
  return heaviest == weights.end() ? "" : heaviest->first;
}

// DistributedOptimizer's step() ends with its one blocking training_step, whatever came before.
// A plain loop marks nothing, but it comes round to its heaviest call once a step.
Bounds StepsOfRank(const std::vector<TracedCall>& calls) {
  const bool marked = std::ranges::count(calls, "training_step", &TracedCall::name) > 0;
  const std::string_view key = HeaviestKey(calls);
  Bounds bounds;
  std::int64_t first_push_us = std::numeric_limits<std::int64_t>::max();
  for (const TracedCall& call : calls) {
    if (Pushes(call)) first_push_us = std::min(first_push_us, call.start_us);
    if (marked ? call.name == "training_step" : Sums(call) && call.key == key) {
      bounds.push_back(call.end_us);
    }
  }
  if (bounds.empty()) return bounds;
  std::optional<std::int64_t> set_up_us;  // The first step's own work comes before its push.
  for (const TracedCall& call : calls) {
    if (call.end_us <= first_push_us) set_up_us = std::max(set_up_us.value_or(0), call.end_us);
  }
  bounds.push_back(set_up_us.value_or(first_push_us));
  std::ranges::sort(bounds);
  return bounds;
}

// For a server whose workers are in no file: all of its time, as one step.
Bounds Extent(const std::vector<TracedSpan>& spans) {
  Bounds bounds;
  for (const TracedSpan& span : spans) {
    if (span.kind == trace::Kind::kWait) continue;
    if (bounds.empty()) bounds = {span.start_us, span.end_us};
    bounds = {std::min(bounds[0], span.start_us), std::max(bounds[1], span.end_us)};
  }
  return bounds;
}

// Sweeps over the spans' ends. Each stretch between two goes to the highest kind that is open.
StepTimes Measure(const TracedProcess& process, const Bounds& bounds) {
  StepTimes times;
  times.process = &process;
  if (bounds.empty()) return times;
  struct Edge {
    std::int64_t us;
    trace::Kind kind;
    int change;
  };
  const bool server = !process.rank;
  std::vector<Edge> edges;
  for (const auto& [start_us, end_us, kind] : process.spans) {
    if (server && kind == trace::Kind::kWait) continue;  // Only the long ones are written.
    edges.insert(edges.end(), {{start_us, kind, +1}, {end_us, kind, -1}});
  }
  std::ranges::sort(edges, {}, &Edge::us);

  std::array<std::int64_t, trace::kKindNames.size()> open = {};
  const auto account = [&]() -> std::int64_t& {
    for (std::size_t kind = open.size(); kind-- > 0;) {
      if (open[kind] > 0) return times.by_kind_us[kind];
    }
    return server ? times.by_kind_us[kWait] : times.outside_us;
  };
  std::int64_t now_us = bounds.front();
  const auto pass_to = [&](std::int64_t us) {
    if (us > now_us) account() += us - std::exchange(now_us, us);
  };
  auto edge = edges.begin();
  for (std::size_t step = 1; step < bounds.size(); ++step) {
    const std::int64_t waited_us = times.by_kind_us[kWait];
    for (; edge != edges.end() && edge->us <= bounds[step]; ++edge) {
      pass_to(edge->us);
      open[static_cast<std::size_t>(edge->kind)] += edge->change;
    }
    pass_to(bounds[step]);
    times.idle_share_by_step.push_back(
        Share(times.by_kind_us[kWait] - waited_us, bounds[step] - bounds[step - 1]));
  }
  times.total_us = bounds.back() - bounds.front();
  return times;
}

bool PollingHidesIdleness(const JobTimes& job) {
  constexpr double kNotable = 0.1;
  double idle = 0;
  double polling = 0;
  for (const StepTimes& times : job.ranks) {
    idle = std::max(idle, times.idle_share());
    polling = std::max(polling, Share(times.by_kind_us[kPoll], times.total_us));
  }
  return polling > std::max(idle, kNotable);
}

void Conclude(JobTimes& job, std::set<std::string>& notes) {
  const auto rank_of = [](const StepTimes& times) { return times.process->rank; };
  std::ranges::stable_sort(job.ranks, {}, rank_of);
  std::size_t stepping = 0;
  std::int64_t distinct = 0;
  std::size_t slowest = 0;
  for (std::size_t i = 0; i < job.ranks.size(); ++i) {
    const StepTimes& times = job.ranks[i];
    if (i == 0 || rank_of(times) != rank_of(job.ranks[i - 1])) ++distinct;
    if (times.steps() == 0) continue;
    if (stepping++ == 0 || times.idle_share() < job.ranks[slowest].idle_share()) slowest = i;
  }
  if (stepping > 1) job.slowest = slowest;
  if (distinct < job.world_size) {
    notes.insert(fmt::format("job {} has {} ranks, and these files have {}. Add the other hosts'.",
                             Quote(job.job), job.world_size, distinct));
  }
  if (distinct < std::ssize(job.ranks) && job.world_size > 1) {
    notes.insert(fmt::format("job {} is here more than once. Summarize each run by itself.",
                             Quote(job.job)));
  }
  if (job.world_size == 1) job.slowest.reset();  // Several such have nothing to do with each other.
  if (job.slowest && PollingHidesIdleness(job)) {
    notes.insert(fmt::format(
        "the ranks of job {} mostly wait for their own GPUs, which includes NCCL's wait for the "
        "others. So another rank may be the slowest. Nsight Systems shows the GPUs' own time.",
        Quote(job.job)));
  }
}

}  // namespace

double StepTimes::idle_share() const { return Share(by_kind_us[kWait], total_us); }

TraceSummary Summarize(const Traces& traces) {
  TraceSummary summary{{}, {}, traces.notes};
  std::map<std::pair<std::string, std::int64_t>, std::vector<StepTimes>> jobs;
  Bounds longest;  // Servers know no steps, and go by these.
  for (const auto& [id, process] : traces.processes) {
    if (!process.rank) continue;
    Bounds bounds = StepsOfRank(process.calls);
    jobs[{process.job, process.world_size}].push_back(Measure(process, bounds));
    // Among equals the earliest, so that the result does not depend on the random ids.
    if (bounds.size() > longest.size() || (bounds.size() == longest.size() && bounds < longest)) {
      longest = std::move(bounds);
    }
  }
  for (auto& [name, ranks] : jobs) {
    summary.jobs.push_back({name.first, name.second, std::move(ranks), std::nullopt});
    Conclude(summary.jobs.back(), summary.notes);
  }
  for (const auto& [id, process] : traces.processes) {
    if (process.rank) continue;
    summary.servers.push_back(longest.empty() ? Measure(process, Extent(process.spans))
                                              : Measure(process, longest));
  }
  std::ranges::sort(summary.servers, {}, [](const StepTimes& times) {
    return std::tie(times.process->host, times.process->server);
  });
  return summary;
}

}  // namespace gradkv::cli
