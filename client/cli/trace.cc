#include "client/cli/trace.h"

#include <algorithm>
#include <iostream>
#include <nlohmann/json.hpp>
#include <utility>

#include "client/cli/table.h"
#include "client/cli/trace_summary.h"
#include "common/core/error.h"
#include "common/core/text.h"

namespace gradkv::cli {
namespace {

using Json = nlohmann::ordered_json;

// Ranks that differ by less than this share of a step have no straggler worth hunting.
constexpr double kEven = 0.05;

// In the order of the columns. What is left of a call is "other".
std::vector<std::pair<std::string, double>> SecondsByKind(const StepTimes& times) {
  const auto seconds = [](std::int64_t us) { return static_cast<double>(us) / 1e6; };
  std::vector<std::pair<std::string, double>> parts;
  for (std::size_t kind = 1; kind < trace::kKindNames.size(); ++kind) {
    parts.emplace_back(trace::kKindNames[kind], seconds(times.by_kind_us[kind]));
  }
  parts.emplace_back("other", seconds(times.by_kind_us.front()));
  parts.emplace_back("outside", seconds(times.outside_us));
  return parts;
}

double StepSeconds(const StepTimes& times) {
  return static_cast<double>(times.total_us) / 1e6 / static_cast<double>(times.steps());
}

Json AsJson(const StepTimes& times) {
  const TracedProcess& process = *times.process;
  Json json = process.rank ? Json{{"rank", *process.rank}} : Json{{"address", process.server}};
  json["host"] = process.host;
  json["steps"] = times.steps();
  json["step_seconds"] = times.steps() > 0 ? Json(StepSeconds(times)) : Json();
  json["idle_share"] = times.steps() > 0 ? Json(times.idle_share()) : Json();
  for (const auto& [kind, seconds] : SecondsByKind(times)) json["seconds"][kind] = seconds;
  json["idle_share_by_step"] = times.idle_share_by_step;
  return json;
}

Json AsJson(const TraceSummary& summary) {
  Json json = {{"jobs", Json::array()}, {"servers", Json::array()}, {"notes", summary.notes}};
  for (const JobTimes& job : summary.jobs) {
    Json entry = {{"job", job.job}, {"world_size", job.world_size}, {"slowest_rank", nullptr}};
    if (job.slowest) entry["slowest_rank"] = job.ranks[*job.slowest].process->rank.value_or(0);
    for (const StepTimes& rank : job.ranks) entry["ranks"].push_back(AsJson(rank));
    json["jobs"].push_back(std::move(entry));
  }
  for (const StepTimes& server : summary.servers) json["servers"].push_back(AsJson(server));
  return json;
}

std::string NameOf(const TracedProcess& process) {
  return process.rank ? fmt::format("rank {}", *process.rank)
                      : "server " + Printable(process.server);
}

std::string Verdict(const JobTimes& job) {
  if (!job.slowest) {
    const bool steps = std::ranges::any_of(job.ranks, &StepTimes::steps);
    return steps ? "There is no other rank to compare with." : "It pushed nothing: no steps.";
  }
  const StepTimes& slowest = job.ranks[*job.slowest];
  const double most = std::ranges::max_element(job.ranks, {}, &StepTimes::idle_share)->idle_share();
  return fmt::format(
      "The slowest is {} on {}{}: it is idle for {:.0f}% of a step, and others for up to {:.0f}%.",
      NameOf(*slowest.process), Printable(slowest.process->host),
      most - slowest.idle_share() < kEven ? ", but only just" : "", 100 * slowest.idle_share(),
      100 * most);
}

std::string Table(const std::vector<StepTimes>& processes) {
  std::vector<Row> rows = {{"", "steps", "idle", "ms a step"}};
  for (const auto& [kind, seconds] : SecondsByKind({})) rows.front().push_back(kind);
  for (const StepTimes& times : processes) {
    Row& row = rows.emplace_back(Row{NameOf(*times.process), std::to_string(times.steps())});
    if (times.steps() == 0) continue;
    row.push_back(fmt::format("{:.0f}%", 100 * times.idle_share()));
    row.push_back(fmt::format("{:.2f}", 1e3 * StepSeconds(times)));
    for (const auto& [kind, seconds] : SecondsByKind(times)) {
      const double ms = 1e3 * seconds / static_cast<double>(times.steps());
      row.push_back(seconds > 0 ? fmt::format("{:.2f}", ms) : "-");
    }
  }
  return FormatTable(rows);
}

std::string AsText(const TraceSummary& summary) {
  std::string text;
  const auto add = [&text](const std::string& part) { text += (text.empty() ? "" : "\n") + part; };
  for (const JobTimes& job : summary.jobs) {
    add((job.job.empty() ? "" : fmt::format("Job {}\n", Quote(job.job))) + Verdict(job) + "\n");
    add(Table(job.ranks));
  }
  if (!summary.servers.empty()) add(Table(summary.servers));
  for (const std::string& note : summary.notes) add("Note: " + Printable(note) + "\n");
  return text;
}

}  // namespace

ExitStatus RunTrace(const TraceOptions& options) {
  const Traces traces = ReadTraces(options.files);
  const TraceSummary summary = Summarize(traces);
  std::cout << (options.json ? AsJson(summary).dump(2) + "\n" : AsText(summary));
  return kDone;
}

}  // namespace gradkv::cli
