#include "client/diagnose/readers/read.h"

#include <algorithm>
#include <array>
#include <utility>

#include "client/diagnose/readers/collector.h"
#include "client/diagnose/readers/format.h"
#include "client/diagnose/readers/lines.h"
#include "client/diagnose/readers/scan.h"
#include "common/core/error.h"
#include "common/core/text.h"

namespace gradkv::diagnose {
namespace {

constexpr std::string_view kExpected =
    "Expected the text that nvidia-smi prints (its table, process rows, --query-gpu or "
    "--query-compute-apps CSV, -q, -q -x or dmon), gpustat's, log lines like \"Device 0: 9294.87 "
    "MB.\" or MemoryMonitor's, or PyTorch's out-of-memory message. Try `nvidia-smi | gradkv mem "
    "-`.";

std::size_t Samples(const Readings& readings) {
  std::size_t most = 0;
  for (const Gpu& gpu : readings.gpus) most = std::max(most, gpu.series.size());
  return most;
}

double MostUsed(const Readings& readings) {
  Range used;
  for (const Gpu& gpu : readings.gpus) {
    for (const Span& span : gpu.series.spans()) used.Add(span.used_mib);
  }
  return used.most;
}

Gpu& FindOrAdd(Readings& readings, int index) {
  const auto at = std::ranges::lower_bound(readings.gpus, index, {}, &Gpu::index);
  if (at != readings.gpus.end() && at->index == index) return *at;
  return *readings.gpus.insert(at, {.index = index});
}

void NoteLeftOut(Readings& kept, const Readings& other) {
  AddNote(kept, fmt::format("The input also has readings from {}, which were left out. Pass them "
                            "on their own to see them.",
                            other.source));
}

// nvidia-smi prints a line of its own for a GPU that it cannot open, in whatever format:
// "Unable to determine the device handle for GPU1: 0000:C1:00.0: Unknown Error".
class LostGpus final : public Format {
 public:
  bool Take(const Line& line) override {
    constexpr std::string_view kLabel = "Unable to determine the device handle for GPU";
    const std::size_t at = line.text.find(kLabel);
    if (at == kNowhere) return false;
    const std::string_view rest = Trim(line.text.substr(at + kLabel.size()));
    const std::string_view name = rest.substr(0, rest.find(": "));
    Report report;
    report.failure = FailureIn(rest.substr(name.size()));
    if (report.failure.empty()) report.failure = "no device handle";
    if (const auto index = ParseWhole(name)) {
      collector_.Add(GpuIndex(*index), std::move(report));
    } else if (ParseBusId(name)) {
      collector_.Note(fmt::format("nvidia-smi could not open GPU {}: {}.", name, report.failure));
    }
    return true;
  }

  Readings Finish() override { return collector_.Finish(); }

 private:
  Collector collector_{"nvidia-smi"};
};

void AddLost(Readings& readings, Readings lost) {
  for (std::string& note : lost.notes) AddNote(readings, std::move(note));
  if (readings.gpus.empty()) readings.source = lost.source;
  for (Gpu& gpu : lost.gpus) {
    Gpu& known = FindOrAdd(readings, gpu.index);
    if (known.series.size() == 0) {
      known = std::move(gpu);
    } else {
      AddNote(readings, fmt::format("At some point nvidia-smi could not open GPU {}: {}.",
                                    gpu.index, gpu.failure));
    }
  }
}

bool ListsWork(const Readings& readings) {
  return std::ranges::any_of(readings.gpus, [](const Gpu& gpu) {
    return std::ranges::any_of(gpu.processes, [](const Process& process) {
      return process.type != Process::Type::kGraphics;
    });
  });
}

void AddOutOfMemory(Readings& readings, Readings message) {
  if (message.gpus.empty()) return;
  const bool steps = readings.scope == Readings::Scope::kProgram;
  // A job's log often starts with a table of idle GPUs, which says nothing about its end.
  const bool idle = !steps && !ListsWork(readings) && MostUsed(readings) < MostUsed(message) / 2;
  if (readings.gpus.empty() || idle) {
    if (!readings.gpus.empty()) NoteLeftOut(message, readings);
    readings = std::move(message);
    return;
  }
  readings.out_of_memory = message.out_of_memory;
  if (!steps) {
    AddNote(readings,
            "PyTorch numbers only the GPUs that it may use, so the GPU in its message "
            "may have another index here.");
    return;
  }
  readings.process_list = message.process_list;
  for (Gpu& from : message.gpus) {
    Gpu& gpu = FindOrAdd(readings, from.index);
    if (!gpu.total_mib) gpu.total_mib = from.total_mib;
    gpu.processes = std::move(from.processes);
    if (gpu.series.size() > 0) continue;
    Sample sample = from.series.last();
    sample.used_mib = sample.reserved_mib;
    gpu.series.Add(sample);
  }
}

bool Offer(Format& format, const Line& line) {
  try {
    if (!format.Take(line)) return false;
  } catch (const Refusal&) {
    // Mixed hosts would be the cause of whatever else is wrong.
    format.origins().AddHostOf(line.text);
    format.origins().CheckHosts();
    throw;
  }
  format.origins().AddHostOf(line.text);
  return true;
}

// `line` follows the reading, for the error.
Readings ReadAll(std::istream& input, std::size_t& line) {
  // Of two with as many samples, the earlier is kept.
  const std::array formats = {XmlFormat(),  TableFormat(),   QueryFormat(), GpustatFormat(),
                              DmonFormat(), MonitorFormat(), StepFormat(),  CsvFormat()};
  const std::unique_ptr<Format> message = OutOfMemoryFormat();
  LostGpus lost;
  const LineCounts counts = ForEachLine(input, [&](const Line& next) {
    line = next.number;
    if (Has(next.text, "CUDA out of memory")) message->origins().AddHostOf(next.text);
    if (message->Take(next) || lost.Take(next)) return;
    // A line this short can only be XML's or a CSV's, and a log may have millions.
    if (!next.text.empty() && next.text.size() < 3) {
      if (!formats.front()->Take(next)) formats.back()->Take(next);
      return;
    }
    for (const auto& format : formats) {
      if (Offer(*format, next)) return;
    }
  });
  line = 0;
  if (counts.binary) {
    throw Refusal(
        fmt::format("it is not text in UTF-8, or in UTF-16 with a byte-order mark. "
                    "Unpack an archive, and save a spreadsheet as CSV. {}",
                    kExpected));
  }

  Readings best;
  std::optional<Refusal> refusal;  // Counts only if nothing else can be read.
  Origins origins = message->origins();
  for (const auto& format : formats) {
    try {
      Readings found = format->Finish();
      if (found.gpus.empty()) continue;
      origins.AddHosts(format->origins());
      format->origins().CheckRanks();
      if (Samples(found) > Samples(best)) std::swap(best, found);
      if (!found.gpus.empty()) NoteLeftOut(best, found);
    } catch (const Refusal& error) {
      if (best.gpus.empty()) origins.AddHosts(format->origins());
      if (!refusal) refusal = error;
    }
  }
  origins.CheckHosts();
  AddOutOfMemory(best, message->Finish());
  if (refusal && best.gpus.empty()) throw Refusal(refusal->what(), refusal->line);
  if (refusal) {
    AddNote(best,
            fmt::format("The text from line {} was left out: {}", refusal->line, refusal->what()));
  }
  AddLost(best, lost.Finish());
  if (counts.too_long > 0) {
    AddNote(best, fmt::format("Lines past the limit of {} MiB were skipped: {}, from line {}.",
                              kLongestLine >> 20, counts.too_long, counts.first_too_long));
  }
  if (!best.gpus.empty()) return best;
  std::string text =
      counts.with_text + counts.too_long == 0 ? "it is empty. " : "no GPU readings were found. ";
  for (const std::string& note : best.notes) text += note + ' ';
  throw Refusal(text.append(kExpected));
}

}  // namespace

Readings Read(std::istream& input, std::string_view name) {
  std::size_t line = 0;
  try {
    return ReadAll(input, line);
  } catch (const Refusal& refusal) {
    if (refusal.line != 0) line = refusal.line;
    throw MakeError(ErrorCode::kInvalidArgument, "{}{}: {}", name,
                    line == 0 ? "" : fmt::format(", line {}", line), refusal.what());
  }
}

}  // namespace gradkv::diagnose
