// What a training loop prints of its own memory at each step.
#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <map>
#include <utility>

#include "client/diagnose/readers/collector.h"
#include "client/diagnose/readers/format.h"
#include "client/diagnose/readers/scan.h"
#include "common/core/text.h"

namespace gradkv::diagnose {
namespace {

std::optional<std::int64_t> TakeWhole(std::string_view& text) {
  text = Trim(text);
  const std::string_view digits = text.substr(0, text.find_first_not_of("0123456789"));
  text.remove_prefix(digits.size());
  return ParseWhole(digits);
}

// Device 0: 9294.87 MB.
class Steps final : public Format {
 public:
  bool Take(const Line& line) override {
    bool taken = false;
    const std::string_view text = line.text;
    for (const std::string_view label : {"Device ", "device ", "GPU "}) {
      for (std::size_t at = text.find(label); at != kNowhere; at = text.find(label, at + 1)) {
        const std::size_t start = at - std::min(at, kLongestLead);
        std::string_view lead = text.substr(start, at - start);
        if (const std::size_t unit = lead.rfind('B'); unit != kNowhere)
          lead.remove_prefix(unit);  // Another entry's end.
        taken |= Entry(lead, label, text.substr(at + label.size()), line);
      }
    }
    return taken;
  }

  Readings Finish() override {
    if (kinds_.empty()) return {};
    Kind& most =
        std::ranges::max_element(kinds_, {}, [](auto& pair) { return pair.second.count; })->second;
    if (kinds_.size() > 1) {
      most.collector.Note(
          fmt::format("The log gives several kinds of figure. Those like line {}'s were read.",
                      most.first_line));
    }
    if (cut_line_ != 0) most.collector.Note(fmt::format("Line {} is cut off.", cut_line_));
    return most.collector.Finish();
  }

 private:
  static constexpr std::size_t kLongestLead = 40;

  // "Allocated on device 0: ..." and "Reserved on device 0: ..." do not make one series.
  struct Kind {
    Collector collector{"a log of steps", Readings::Scope::kProgram};
    std::size_t count = 0;
    std::size_t first_line = 0;
  };

  static unsigned KindOf(std::string_view lead, std::string_view label) {
    unsigned kind = label == "GPU " ? 1 : 0;
    for (const char* word : {"llocated", "eserved", "ached", "ax mem", "eak mem"})
      kind = kind * 2 + (Has(lead, word) ? 1 : 0);
    return kind;
  }

  bool Entry(std::string_view lead, std::string_view label, std::string_view text,
             const Line& line) {
    const std::optional<std::int64_t> index = TakeWhole(text);
    text = Trim(text);
    if (!index || !text.starts_with(':')) return false;
    text = Trim(text.substr(1));
    Report report;
    report.sample.used_mib = TakeSize(text);
    if (!report.sample.used_mib) {
      if (text.find_first_not_of("0123456789., MGi") == kNowhere) cut_line_ = line.number;
      return false;
    }
    // In "GPU 0: 80 GB free" or "GPU 0: 12 GB/s", the figure is something else.
    text = Trim(text);
    const bool goes_on = !text.empty() && (IsLetter(text.front()) || text.starts_with("/s"));
    if (goes_on && !text.starts_with(label) && !text.starts_with("used") &&
        !text.starts_with("allocated")) {
      return false;
    }
    const bool capacity = Has(lead, "ree mem") || Has(lead, "vailable") || Has(lead, "otal mem");
    if (capacity && !Has(lead, "use") && !Has(lead, "llocated")) return false;
    Kind& kind = kinds_[KindOf(lead, label)];
    if (kind.count++ == 0) kind.first_line = line.number;
    kind.collector.Add(GpuIndex(*index), std::move(report));
    return true;
  }

  std::map<unsigned, Kind> kinds_;
  std::size_t cut_line_ = 0;
};

// gradkv memory: step=12 gpu=0 allocated=1234.5MiB reserved=2048.0MiB peak=1800.2MiB total=...
class Monitor final : public Format {
 public:
  bool Take(const Line& line) override {
    constexpr std::string_view kLabel = "gradkv memory:";
    const std::string_view text = line.text;
    std::size_t at = text.find(kLabel);
    if (at == kNowhere) return false;
    // Ranks that share a stream may write into each other's lines.
    while (at != kNowhere) {
      const std::size_t next = text.find(kLabel, at + 1);
      Entry(text.substr(at, next - at), line);
      at = next;
    }
    return true;
  }

  Readings Finish() override { return collector_.Finish(); }

 private:
  void Entry(std::string_view text, const Line& line) {
    const auto after = [text](std::string_view key) {
      const std::size_t at = text.find(key);
      return at == kNowhere ? "" : text.substr(at + key.size());
    };
    const auto whole = [&](std::string_view key) {
      std::string_view rest = after(key);
      return TakeWhole(rest);
    };
    const std::optional<std::int64_t> step = whole("step=");
    const std::optional<std::int64_t> gpu = whole("gpu=");
    Report report;
    Sample& sample = report.sample;
    sample.allocated_mib = LeadingSize(after("allocated="));
    sample.used_mib = sample.reserved_mib = LeadingSize(after("reserved="));
    sample.peak_mib = LeadingSize(after("peak="));
    report.total_mib = LeadingSize(after("total="));
    if (!step || !gpu || !sample.used_mib) {
      if (step) collector_.Note(fmt::format("Line {} is cut off.", line.number));
      return;
    }
    const int index = GpuIndex(*gpu);
    const auto [last, first] = last_steps_.try_emplace(index, *step);
    if (!first && std::exchange(last->second, *step) == *step) {
      collector_.Note(
          "Some steps come twice for one GPU, as when ranks on several hosts share a "
          "log. The first of each was read: pass one host's lines to tell them apart.");
      return;
    }
    collector_.Add(index, std::move(report));
  }

  Collector collector_{"gradkv's MemoryMonitor", Readings::Scope::kProgram};
  std::map<int, std::int64_t> last_steps_;
};

}  // namespace

std::unique_ptr<Format> StepFormat() { return std::make_unique<Steps>(); }
std::unique_ptr<Format> MonitorFormat() { return std::make_unique<Monitor>(); }

}  // namespace gradkv::diagnose
