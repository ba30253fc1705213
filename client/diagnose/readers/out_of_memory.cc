// PyTorch's "CUDA out of memory". Up to 2.0 it goes on
//   Tried to allocate 20.00 MiB (GPU 0; 11.17 GiB total capacity; 10.50 GiB already allocated; ...
// and since then
//   Tried to allocate 20.00 MiB. GPU 0 has a total capacity of 79.25 GiB of which 6.00 MiB is ...
#include <algorithm>
#include <map>
#include <utility>

#include "client/diagnose/readers/collector.h"
#include "client/diagnose/readers/format.h"
#include "client/diagnose/readers/scan.h"

namespace gradkv::diagnose {
namespace {

constexpr std::string_view kStart = "Tried to allocate";
constexpr std::size_t kMostLines = 16;  // That a message may be wrapped over.

std::string_view After(std::string_view text, std::string_view phrase) {
  const std::size_t at = text.find(phrase);
  return at == kNowhere ? "" : text.substr(at + phrase.size());
}

// The size in the two words before `phrase`.
std::optional<double> SizeBefore(std::string_view text, std::string_view phrase) {
  std::size_t at = text.find(phrase);
  for (int word = 0; word < 2; ++word) {
    if (at == kNowhere || at == 0) return std::nullopt;
    at = text.rfind(' ', at - 1);
  }
  return at == kNowhere ? std::nullopt : LeadingSize(text.substr(at));
}

std::optional<double> Either(std::optional<double> first, std::optional<double> second) {
  return first ? first : second;
}

// Version 2.3 prints the index as a byte, which is often lost on the way.
std::optional<std::int64_t> Index(std::string_view text) {
  text = After(text.substr(0, 48), "GPU ");
  if (!text.empty() && text.front() > 0 && text.front() < ' ') return text.front();
  const std::size_t end = text.find_first_of(" ;");
  return end == kNowhere ? std::nullopt : ParseWhole(text.substr(0, end));
}

class Message final : public Format {
 public:
  bool Take(const Line& line) override {
    std::string_view text = line.text;
    const std::size_t head = text.find("CUDA out of");
    if (head != kNowhere) Parse();
    if (lines_ == 0) {
      const std::size_t start = std::min(head, text.find(kStart));
      if (start == kNowhere) return false;
      text.remove_prefix(start);
    }
    // Wrapped lines may be quoted or commented out.
    text.remove_prefix(std::min(text.find_first_not_of("># \t"), text.size()));
    for (const char c : text) {
      if (c != ' ' || !text_.ends_with(' ')) text_ += c;
    }
    if (!text_.ends_with(' ')) text_ += ' ';
    const bool last = Has(text, "unallocated") || Has(text, "PyTorch)") || Has(text, "cached)");
    if (last || ++lines_ == kMostLines) Parse();
    return false;  // The lines after a cut-off message may be another format's.
  }

  Readings Finish() override {
    Parse();
    Snapshot snapshot;
    for (auto& [index, report] : gpus_) {
      if (!report.processes.empty()) snapshot.process_list = Readings::ProcessList::kPartial;
      snapshot.gpus[index] = std::move(report);
    }
    collector_.Add(snapshot);
    Readings readings = collector_.Finish();
    readings.out_of_memory = first_;
    return readings;
  }

 private:
  void Parse() {
    const std::string_view text = text_;
    std::size_t at = text.find(kStart);
    while (at != kNowhere) {
      const std::size_t next = text.find(kStart, at + 1);
      ParseOne(text.substr(at + kStart.size(), next - at - kStart.size()),
               text.substr(0, at).ends_with("CUDA out of memory. "));
      at = next;
    }
    text_.clear();
    lines_ = 0;
  }

  void ParseOne(std::string_view text, bool says_cuda) {
    const std::optional<double> asked = LeadingSize(text);
    Report report;
    // The second spelling is that of version 2.1.
    report.total_mib = Either(Either(LeadingSize(After(text, "total capacity of")),
                                     LeadingSize(After(text, "total capacty of"))),
                              SizeBefore(text, " total capacity;"));
    if (!says_cuda && !(asked && report.total_mib)) return;
    const std::optional<double> free =
        Either(SizeBefore(text, " is free"), SizeBefore(text, " free;"));
    Sample& sample = report.sample;
    if (report.total_mib && free) sample.used_mib = std::max(*report.total_mib - *free, 0.0);
    sample.allocated_mib =
        Either(SizeBefore(text, " is allocated by"), SizeBefore(text, " already allocated"));
    sample.reserved_mib = SizeBefore(text, " reserved in total");
    // "Cached", in the oldest versions, also leaves out what is allocated.
    const std::optional<double> spare =
        Either(SizeBefore(text, " is reserved by"), SizeBefore(text, " cached)"));
    if (sample.allocated_mib && spare) sample.reserved_mib = *sample.allocated_mib + *spare;
    report.processes = Processes(text, report.total_mib);
    report.cut = !sample.used_mib;

    const std::optional<std::int64_t> number = Index(text);
    const int index = GpuIndex(number.value_or(0));
    if (report.cut && (gpus_.contains(index) || (!number && first_))) return;
    if (!number) collector_.Note("The message does not say which GPU, so it is shown as GPU 0.");
    if (!first_ || first_->gpu == index) {
      first_ = {index,
                asked,
                free,
                report.total_mib,
                SizeBefore(text, " allowed;"),
                sample.allocated_mib,
                sample.reserved_mib,
                LeadingSize(After(text, "this process has"))};
    }
    gpus_[index] = std::move(report);
    std::size_t processes = 0;
    for (const auto& [other, gpu] : gpus_) processes += gpu.processes.size();
    CheckProcessCount(processes);
  }

  static std::vector<Process> Processes(std::string_view text, std::optional<double> total) {
    std::vector<Process> processes;
    const auto add = [&](Process process, std::string_view size) {
      process.used_mib = LeadingSize(size);
      if (!process.used_mib) return;
      if (total && *process.used_mib > *total) process.used_mib.reset();  // WSL's "not available".
      process.type = Process::Type::kCompute;
      processes.push_back(std::move(process));
      CheckProcessCount(processes.size());
    };
    add({.name = "this process"}, After(text, "this process has"));
    while (!(text = After(text, "Process ")).empty()) {
      const std::size_t end = text.substr(0, 24).find(" has ");
      const auto pid = end == kNowhere ? std::nullopt : ParseWhole(text.substr(0, end));
      if (pid) add({.pid = pid}, text.substr(end + 4));
    }
    return processes;
  }

  Collector collector_{"PyTorch's out-of-memory message"};
  std::map<int, Report> gpus_;        // Each one's last message.
  std::optional<OutOfMemory> first_;  // Of the GPU that ran out first.
  std::string text_;                  // With single spaces.
  std::size_t lines_ = 0;
};

}  // namespace

std::unique_ptr<Format> OutOfMemoryFormat() { return std::make_unique<Message>(); }

}  // namespace gradkv::diagnose
