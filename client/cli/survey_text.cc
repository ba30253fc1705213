#include <algorithm>
#include <set>

#include "client/cli/survey.h"
#include "client/cli/table.h"
#include "common/core/bytes.h"
#include "common/core/error.h"
#include "common/core/text.h"
#include "proto/convert.h"

namespace gradkv::cli {
namespace {

using FailedJob = v1::StatusReply::FailedJob;
using Job = v1::StatusReply::Job;
using Memory = v1::StatusReply::Memory;
using Wait = v1::StatusReply::Wait;

// --json has the rest.
constexpr int kMostWaits = 5;
constexpr int kMostWorkers = 8;
constexpr std::size_t kMostFailures = 5;

std::string FormatSeconds(double seconds) {
  if (seconds < 120) return fmt::format("{:.1f} s", seconds);
  if (seconds < 7200) return fmt::format("{:.0f} min", seconds / 60);
  if (seconds < 172800) return fmt::format("{:.1f} h", seconds / 3600);
  return fmt::format("{:.1f} days", seconds / 86400);
}

std::string NameJob(const std::string& job, const std::string& name) {
  const auto show = [](const std::string& text) {
    return text.empty() ? "(unnamed)" : '"' + Printable(text) + '"';
  };
  return fmt::format("job {}, store {}", show(job), show(name));
}

std::string ServerTable(const Survey& survey) {
  std::vector<Row> rows = {
      {"server", "instance", "version", "up", "jobs", "finished", "failed", "received", "sent"}};
  for (const auto& [address, status, error] : survey.servers) {
    if (error) {
      rows.push_back({address, "no answer"});
      continue;
    }
    rows.push_back({address, wire::FormatId(status.instance()), Printable(status.version()),
                    FormatSeconds(status.uptime_seconds()), std::to_string(status.jobs_size()),
                    std::to_string(status.jobs_finished()), std::to_string(status.jobs_failed()),
                    FormatBytes(status.received_bytes()), FormatBytes(status.sent_bytes())});
  }
  return FormatTable(rows);
}

// A server has no `gradients`, which are a worker's tensors from Store::Empty.
Row MemoryRow(const std::string& name, const Memory& memory, std::uint64_t limit) {
  return {name,
          FormatBytes(memory.weights()),
          FormatBytes(memory.optimizer_state()),
          FormatBytes(memory.staging()),
          FormatBytes(memory.cached()),
          FormatBytes(memory.total()),
          FormatBytes(memory.peak()),
          FormatBytes(limit),
          fmt::format("{:.0f}%", 100.0 * memory.total() / std::max<std::uint64_t>(limit, 1))};
}

std::string MemoryTable(const Survey& survey) {
  std::vector<Row> rows = {{"memory", "weights", "optimizer_state", "staging", "cached", "total",
                            "peak", "limit", "used"}};
  for (const auto& [address, status, error] : survey.servers) {
    if (!error) rows.push_back(MemoryRow(address, status.memory(), status.memory_limit()));
  }
  if (rows.size() > 2) rows.push_back(MemoryRow("all", survey.memory, survey.memory_limit));
  std::string text = FormatTable(rows);
  if (survey.imbalance) {
    text +=
        fmt::format("imbalance ratio {:.2f}: the total on {} over the median of the others\n",
                    survey.imbalance->ratio, survey.servers[survey.imbalance->heaviest].address);
  }
  return text;
}

std::string NameMode(const Job& job) {
  if (job.min_workers() > 0) return fmt::format("elastic down to {}", job.min_workers());
  if (job.mode() != "async") return "sync";
  return job.has_staleness() ? fmt::format("async with staleness {}", job.staleness()) : "async";
}

// A value that has no label goes under the one before it.
std::string Line(std::string_view label, std::string_view value) {
  return fmt::format("  {:<11}{}\n", label, value);
}

std::string WorkerLines(const Job& job) {
  const auto counts = [&](const v1::StatusReply::Worker& worker) {
    return job.min_workers() == 0 || !(worker.left() || worker.joining());
  };
  std::string joined =
      fmt::format("{} of {}", std::ranges::count_if(job.workers(), counts), job.world_size());
  if (job.running() && job.sources() != job.world_size()) {
    joined += fmt::format(", as {} source{}", job.sources(), job.sources() == 1 ? "" : "s");
  }
  std::string text = Line("workers", joined);

  // In a large job, the addresses worth the room are those of the ranks that hold it up.
  std::set<std::uint32_t> awaited;
  for (const Wait& wait : job.waits()) awaited.insert(wait.missing().begin(), wait.missing().end());
  int shown = 0;
  for (const v1::StatusReply::Worker& worker : job.workers()) {
    const bool notable = worker.left() || worker.joining() || awaited.contains(worker.rank());
    if (!notable && job.workers_size() > kMostWorkers) continue;
    if (++shown > kMostWorkers) break;
    text += Line(
        "", fmt::format("rank {} at {}{}{}", worker.rank(), Printable(worker.address()),
                        worker.left() ? " has left" : "", worker.joining() ? " is joining" : ""));
  }
  const int first = std::max(0, job.changes_size() - kMostWorkers);
  for (int i = first; i < job.changes_size(); ++i) {
    const v1::StatusReply::Change& change = job.changes(i);
    text += Line(i == first ? "changes" : "",
                 fmt::format("rank {} {} {} ago", change.rank(), Printable(change.what()),
                             FormatSeconds(change.seconds_ago())));
  }
  return text;
}

std::string WaitLines(const Job& job) {
  std::string text;
  for (int i = 0; i < std::min(job.waits_size(), kMostWaits); ++i) {
    const Wait& wait = job.waits(i);
    const std::vector<int> missing(wait.missing().begin(), wait.missing().end());
    text +=
        Line(i == 0 ? "waiting" : "", fmt::format("{} for {}: {}", FormatSeconds(wait.seconds()),
                                                  NameRanks(missing), Printable(wait.what())));
  }
  return job.waits_size() > kMostWaits ? text + Line("", "and more, which --json shows") : text;
}

std::string JobLines(const WholeJob& whole) {
  const Job& job = whole.job;
  std::string text =
      fmt::format("{}: {}, {}, started {} ago\n", NameJob(job.job(), job.name()), NameMode(job),
                  job.running() ? "running" : "joining", FormatSeconds(job.age_seconds()));
  text += Line("attempt", wire::FormatId(job.attempt()));
  text += WorkerLines(job);
  text += Line("rounds", std::to_string(job.rounds()));
  if (job.mode() == "async")
    text += Line("staleness", fmt::format("{} at most", job.max_staleness()));
  std::string memory = FormatBytes(job.memory().total());
  if (job.num_servers() > 1) {
    memory += fmt::format(" on {} of its {} servers", whole.servers.size(), job.num_servers());
  }
  return text + Line("memory", memory) + WaitLines(job);
}

std::string FailureLines(const Survey& survey) {
  std::vector<FailedJob> failures;
  for (const Answer& answer : survey.servers) {
    failures.insert(failures.end(), answer.status.failures().begin(),
                    answer.status.failures().end());
  }
  if (failures.empty()) return "";
  std::ranges::stable_sort(failures, {}, &FailedJob::seconds_ago);

  std::string text = "\nrecent failures, the newest first\n";
  std::set<std::string> shown;  // Each of a job's servers reports its failure.
  for (const FailedJob& failure : failures) {
    const std::string name = fmt::format("{}, attempt {}", NameJob(failure.job(), failure.name()),
                                         wire::FormatId(failure.attempt()));
    const std::string cause = Printable(failure.code() + ": " + failure.message());
    if (!shown.insert(name + cause).second) continue;
    if (shown.size() > kMostFailures) return text + "  and more, which --json shows\n";
    text +=
        fmt::format("  {}, {} ago\n    {}\n", name, FormatSeconds(failure.seconds_ago()), cause);
  }
  return text;
}

}  // namespace

std::string FormatText(const Survey& survey) {
  const auto failed = [](const Answer& answer) { return answer.error.has_value(); };
  if (std::ranges::all_of(survey.servers, failed)) return "";
  std::string text = ServerTable(survey) + '\n' + MemoryTable(survey);
  for (const WholeJob& job : survey.jobs) text += '\n' + JobLines(job);
  if (survey.jobs.empty()) text += "\nno jobs\n";
  return text + FailureLines(survey);
}

}  // namespace gradkv::cli
