#include "client/diagnose/findings.h"

#include <algorithm>
#include <array>
#include <utility>

#include "client/diagnose/causes.h"
#include "client/diagnose/phrases.h"
#include "common/memory/report.h"

namespace gradkv::diagnose {
namespace {

// An idle GPU shows a few MiB, or in older tools the driver's reserve.
bool InUse(const Gpu& gpu, double heaviest, Readings::Scope scope) {
  const double used = gpu.used_mib().value_or(0);
  if (used <= 0) return false;
  if (scope == Readings::Scope::kProgram || std::ranges::any_of(gpu.processes, Computes))
    return true;
  const bool reserve = used < 0.03 * gpu.total_mib.value_or(0) && used < heaviest / 10;
  return used >= kIdleMib && !reserve;
}

std::vector<int> IndicesOf(std::span<const Holders> gpus) {
  std::vector<int> indices;
  for (const Holders& holders : gpus) indices.push_back(holders.gpu->index);
  return indices;
}

void Weigh(std::span<const Holders> gpus, Diagnosis& diagnosis) {
  std::vector<double> amounts;
  for (const Holders& holders : gpus) amounts.push_back(holders.gpu->used_mib().value_or(0));
  const auto heaviest = std::ranges::max_element(amounts);
  if (heaviest == amounts.end() || *heaviest <= 0) return;
  diagnosis.heaviest = gpus[heaviest - amounts.begin()].gpu->index;
  if (const std::optional<Imbalance> imbalance = FindImbalance(amounts)) {
    diagnosis.ratio = imbalance->ratio;
  }
}

std::optional<Finding> FindFailure(const Readings& readings) {
  Finding finding{Cause::kUnknown,
                  {},
                  {},
                  "Look for Xid errors with `sudo dmesg | grep -i xid`. A "
                  "GPU that has failed needs a reset or a reboot."};
  for (const Gpu& gpu : readings.gpus) {
    // A container is often kept from the GPUs that are not its own.
    if (gpu.failure.empty() || gpu.failure.find("Permission") != std::string::npos) continue;
    finding.gpus.push_back(gpu.index);
    AddSentence(finding.evidence,
                fmt::format("GPU {} cannot be read: {}.", gpu.index, gpu.failure));
  }
  return finding.gpus.empty() ? std::nullopt : std::optional(finding);
}

std::string DescribeCache(const Gpu& gpu) {
  const Sample& last = gpu.series.last();
  if (!last.allocated_mib || !last.reserved_mib) return {};
  return fmt::format("On GPU {}, {} is tensors and {} is cache, which PyTorch reuses.", gpu.index,
                     Mib(*last.allocated_mib), Mib(*last.reserved_mib - *last.allocated_mib));
}

std::string DescribeLoad(std::span<const Holders> in_use) {
  Range load;
  for (const Holders& holders : in_use) {
    for (const Span& span : holders.gpu->series.spans()) load.Add(span.utilization_percent);
  }
  if (load.count > in_use.size()) {
    return load.most < 5 ? "The memory is held, but no work was done in any sample." : "";
  }
  if (load.count == 0 || load.most == 0 || load.least >= Span::kIdlePercent) return {};
  return fmt::format(
      "Utilization is as low as {:.0f}%, but that is load, and one sample says little of it: "
      "--watch takes more.",
      load.least);
}

std::vector<Holders> ThoseInUse(const Readings& readings, const std::vector<Holders>& all) {
  double heaviest = 0;
  for (const Gpu& gpu : readings.gpus) heaviest = std::max(heaviest, gpu.used_mib().value_or(0));
  std::vector<Holders> in_use;
  std::ranges::copy_if(all, std::back_inserter(in_use), [&](const Holders& holders) {
    return InUse(*holders.gpu, heaviest, readings.scope);
  });
  return in_use;
}

// For when nothing is wrong with the balance.
Finding Summarize(std::span<const Holders> all, std::span<const Holders> in_use) {
  const std::span<const Holders> shown = in_use.empty() ? all : in_use;
  Range used;
  for (const Holders& holders : shown) used.Add(holders.gpu->used_mib());
  Finding finding{shown.size() == 1 ? Cause::kSingleGpu : Cause::kBalanced,
                  IndicesOf(shown),
                  {},
                  "Nothing to change for balance."};
  if (used.count == 0) {
    if (shown.size() != 1) finding.cause = Cause::kUnknown;
    finding.evidence = "The input has no figure for the memory in use.";
    finding.fix =
        "Log the program's own figures with gradkv.torch.MemoryMonitor, and pass that log.";
    return finding;
  }
  const std::string holding =
      fmt::format("{} hold{} {}", NameGpus(finding.gpus), shown.size() == 1 ? "s" : "",
                  MibRange(used.least, used.most));
  if (in_use.empty()) {
    finding.evidence = holding + ", so no job is running.";
    finding.fix = "Take the reading while the job trains.";
    return finding;
  }
  finding.evidence = holding + (shown.size() > 1  ? ", and none stands above the rest."
                                : all.size() == 1 ? ", and there is no other to compare it with."
                                                  : ", and the job is on no other.");
  AddSentence(finding.evidence, DescribeCache(*shown.front().gpu));
  AddSentence(finding.evidence, DescribeLoad(in_use));
  return finding;
}

// The GPUs differ, but not among those that one job has.
Finding SummarizeApart(std::span<const Holders> in_use, const Diagnosis& diagnosis) {
  std::vector<Holders> job;
  std::ranges::copy_if(in_use, std::back_inserter(job),
                       [](const auto& h) { return !h.job.empty(); });
  Finding finding = Summarize(in_use, job.empty() ? in_use : job);
  AddSentence(finding.evidence,
              fmt::format("The ratio of {:.2f} also counts GPUs that hold only what looks like a "
                          "desktop or a separate job.",
                          diagnosis.ratio.value_or(1)));
  return finding;
}

// The last sample is idle, so the balance is that of earlier ones.
std::optional<Finding> JudgeEndedJob(const Readings& readings) {
  const Readings earlier = WhileTheJobRan(readings);
  const std::vector<Holders> all = FindHolders(earlier);
  const std::vector<Holders> in_use = ThoseInUse(earlier, all);
  if (in_use.empty()) return std::nullopt;
  Finding finding = FindHeavyGpu(in_use).value_or(Summarize(all, in_use));
  finding.evidence = "The job had ended by the last sample. While it ran: " + finding.evidence;
  return finding;
}

}  // namespace

std::string_view CauseName(Cause cause) {
  constexpr std::array<std::string_view, 10> kNames = {
      "stray-contexts", "one-gpu-heavy", "other-process", "no-process", "first-step-peak",
      "growing",        "starved",       "balanced",      "single-gpu", "unknown"};
  return kNames.at(static_cast<std::size_t>(cause));
}

Diagnosis Diagnose(const Readings& readings) {
  const std::vector<Holders> all = FindHolders(readings);
  const std::vector<Holders> in_use = ThoseInUse(readings, all);
  Diagnosis diagnosis;
  Weigh(in_use.empty() ? all : in_use, diagnosis);
  std::vector<Finding>& findings = diagnosis.findings;
  const auto add = [&findings](std::optional<Finding> finding) {
    if (!finding) return;
    const auto same = std::ranges::find_if(findings, [&finding](const Finding& earlier) {
      return earlier.cause == finding->cause && earlier.gpus == finding->gpus;
    });
    if (same == findings.end() || same->cause == Cause::kUnknown) {
      findings.push_back(std::move(*finding));
    } else {
      AddSentence(same->evidence, finding->evidence);
    }
  };

  // Who else is there comes before the job's own shares, which it may have distorted.
  add(FindStrayContexts(in_use));
  add(FindPiledRanks(all, in_use));
  // The message's own rows have no names, and it knows which of them ran out.
  if (!readings.out_of_memory || readings.process_list == Readings::ProcessList::kComplete) {
    add(FindOtherProcesses(in_use));
  }
  if (readings.process_list == Readings::ProcessList::kComplete &&
      readings.scope == Readings::Scope::kDevice) {
    add(FindUnownedMemory(in_use));
  }
  add(FindHeavyGpu(in_use));
  std::optional<Finding> ended = in_use.empty() ? JudgeEndedJob(readings) : std::nullopt;
  if (ended && ended->cause == Cause::kOneGpuHeavy) add(std::exchange(ended, {}));
  const bool explained = !findings.empty() || readings.out_of_memory;
  add(FindGrowth(readings));
  add(ExplainOutOfMemory(readings));
  add(FindFirstStepPeak(readings));
  add(FindStarvation(readings));
  add(FindFailure(readings));
  if (explained && !findings.empty()) return diagnosis;

  const auto apart = [](const Holders& h) { return h.job.empty() && !h.others.empty(); };
  const bool shared = in_use.size() > 1 && std::ranges::any_of(in_use, apart);
  add(shared ? SummarizeApart(in_use, diagnosis) : ended.value_or(Summarize(all, in_use)));
  return diagnosis;
}

}  // namespace gradkv::diagnose
