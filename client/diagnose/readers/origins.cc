#include "client/diagnose/readers/origins.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>

#include "client/diagnose/readers/format.h"
#include "client/diagnose/readers/scan.h"
#include "common/core/error.h"
#include "common/core/text.h"

namespace gradkv::diagnose {
namespace {

constexpr std::size_t kLongestPrefix = 160;
constexpr std::size_t kMostKept = 64;
constexpr std::size_t kMostNamed = 8;
constexpr std::size_t kMostTasksInOrder = 16;  // More numbers than this, in order, are a counter.

std::string_view TakeWord(std::string_view& text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t>"), text.size()));
  const std::string_view word = text.substr(0, text.find_first_of(" \t"));
  text.remove_prefix(word.size());
  return word;
}

std::optional<std::int64_t> LeadingWhole(std::string_view text) {
  return ParseWhole(text.substr(0, text.find_first_not_of("0123456789")));
}

// "[rank3]:", "Rank 3", torchrun's "[default3]:" and mpirun's "[1,3]<stdout>:".
std::optional<std::int64_t> RankIn(std::string_view prefix) {
  const std::string lower = Lower(prefix);
  for (const std::string_view label : {"rank", "[default"}) {
    const std::size_t at = lower.find(label);
    if (at == kNowhere) continue;
    const std::size_t digits = lower.find_first_not_of(" =:_-", at + label.size());
    if (digits == kNowhere) continue;
    if (const auto rank = LeadingWhole(prefix.substr(digits))) return rank;
  }
  const std::size_t tag = prefix.find("]<std");
  return tag == kNowhere ? std::nullopt : LeadingWhole(prefix.substr(prefix.rfind(',', tag) + 1));
}

template <typename Set, typename Show>
std::string List(const Set& items, Show show) {
  std::string text;
  std::size_t count = 0;
  for (const auto& item : items) {
    if (count == kMostNamed) return text + " and more";
    if (count++ > 0) text += count == items.size() ? " and " : ", ";
    text += show(item);
  }
  return text;
}

}  // namespace

bool IsLogWord(std::string_view word) {
  const std::string stem = Lower(word.substr(0, word.find_last_not_of("0123456789_-.") + 1));
  const bool glog = word.size() == 5 && Has("IWE", word.substr(0, 1)) && stem.size() == 1;
  return glog ||
         IsAnyOf(stem, {"trace", "debug", "info", "notice", "warn", "warning", "error", "critical",
                        "fatal", "stdout", "stderr", "rank", "default", "pid", "thread"}) ||
         IsAnyOf(stem, {"step", "steps", "epoch", "epochs", "ep", "iter", "iteration", "it",
                        "batch", "sample", "samples", "tokens", "time", "loss", "nan", "inf"}) ||
         IsAnyOf(Lower(word),
                 {"mon", "tue", "wed", "thu", "fri", "sat", "sun", "jan", "feb", "mar", "apr",
                  "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec", "am",  "pm",  "utc"});
}

bool IsHostName(std::string_view word) {
  const auto fits = [](char c) { return IsLetter(c) || IsDigit(c) || Has("-._", {&c, 1}); };
  if (word.empty() || !std::ranges::all_of(word, fits)) return false;
  if (!IsLetter(word.front())) return IsDigit(word.front()) && std::ranges::count(word, '.') == 3;
  return !IsLogWord(word) && !word.ends_with("Error") && !word.starts_with("GPU") &&
         !IsAnyOf(Lower(word), {"before", "after", "start", "end", "train", "eval", "val", "test"});
}

void Origins::AddHostOf(std::string_view line) {
  line = line.substr(0, kLongestPrefix);
  if (const std::size_t ray = line.find(", ip="); ray != kNowhere) {
    line.remove_prefix(ray + 5);
    AddHost(line.substr(0, line.find(')')));
    return;
  }
  for (std::string_view word = TakeWord(line); !word.empty(); word = TakeWord(line)) {
    const bool colon = word.ends_with(':');
    if (colon) word.remove_suffix(1);
    const bool brackets = word.starts_with('[') && word.ends_with(']');
    if (brackets) word = word.substr(1, word.size() - 2);
    if (brackets && word.starts_with("pod/")) word = word.substr(4, word.find('/', 4) - 4);
    if (IsHostName(word)) {
      const bool numbered = std::ranges::any_of(word, IsDigit);
      const bool marked = colon || brackets || Trim(line).starts_with('|');
      const bool plain = numbered && word.front() >= 'a';
      if ((marked && numbered) || (writer_ == Writer::kTool && (colon || plain))) AddHost(word);
      return;
    }
    // Only a time or a log level may come before the host.
    if (word.starts_with('[')) word.remove_prefix(1);
    if (word.ends_with(',') || !(StartsWithDigit(word) || IsLogWord(word))) return;
  }
}

void Origins::AddHost(std::string_view host) {
  if (!host.empty() && hosts_.size() < kMostKept) hosts_.emplace(host.substr(0, kLongestPrefix));
}

void Origins::AddHosts(const Origins& other) {
  for (const std::string& host : other.hosts_) AddHost(host);
}

void Origins::Labels::Add(std::int64_t label, std::size_t line) {
  if (seen.empty()) first_line = line;
  if (seen.contains(label)) (label == last ? repeated : returned) = true;
  unordered |= label < last && label != 0;
  if (seen.size() < kMostKept || label == 0) seen.insert(label);
  last = label;
}

void Origins::AddRankOf(std::string_view prefix, int gpu, std::size_t line) {
  if (prefix.empty()) return;
  prefix = prefix.substr(0, kLongestPrefix);
  if (const auto rank = RankIn(prefix)) ranks_[gpu].Add(*rank, line);
  const std::string_view word = TakeWord(prefix);
  if (!word.ends_with(':')) return;
  if (const auto number = ParseWhole(word.substr(0, word.size() - 1))) {
    numbers_[gpu].Add(*number, line);
  }
}

bool Origins::AreTasks(const Labels& numbers) const {
  if (numbers.seen.size() < 2) return false;
  // A counter that starts over at each epoch goes back to 0 or 1.
  if (!numbers.seen.contains(0)) return numbers.returned && !numbers.seen.contains(1);
  if (numbers.returned && numbers.unordered) return true;
  return numbers.seen.size() <= kMostTasksInOrder &&
         (numbers.returned || (numbers.repeated && writer_ == Writer::kTool));
}

void Origins::CheckHosts() const {
  if (hosts_.size() < 2) return;
  throw Refusal(fmt::format(
      "the readings seem to come from several hosts: {}. Pass one host's readings at a time, with "
      "any header above them: `grep -w` with its name picks out its lines. If these are not "
      "hosts, remove them from the lines.",
      List(hosts_, [](const std::string& host) { return Quote(host); })));
}

void Origins::CheckRanks() const {
  const auto number = [](std::int64_t label) { return std::to_string(label); };
  for (const auto& [gpu, ranks] : ranks_) {
    if (ranks.seen.size() < 2) continue;
    throw Refusal(
        fmt::format("ranks {} each report a GPU {}, which may not be the same GPU. Use grep to "
                    "pass the lines of one rank, or of ranks whose GPUs have different numbers.",
                    List(ranks.seen, number), gpu),
        ranks.first_line);
  }
  for (const auto& [gpu, numbers] : numbers_) {
    if (!AreTasks(numbers)) continue;
    throw Refusal(
        fmt::format("the tasks labelled {} each report a GPU {}, which may not be the same GPU. "
                    "Pass one task's lines, as with `grep '^ *{}:'`. If the labels only count "
                    "samples, remove them with `cut -d: -f2-`.",
                    List(numbers.seen, number), gpu, *numbers.seen.begin()),
        numbers.first_line);
  }
}

}  // namespace gradkv::diagnose
