// Who printed a reading, going by the log's prefix. Two hosts' GPU 0 do not make one series.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>

namespace gradkv::diagnose {

// A log level, part of a date, or a counter's or a rank's label, with or without its number.
bool IsLogWord(std::string_view word);

bool IsHostName(std::string_view word);

class Origins {
 public:
  // In a program's own lines, "train:" is more likely than a host, and "12:" than a task's label.
  enum class Writer : std::uint8_t { kTool, kProgram };

  explicit Origins(Writer writer) : writer_(writer) {}

  // From a prefix such as pdsh's "node1: ", if the line has one.
  void AddHostOf(std::string_view line);
  void AddHost(std::string_view host);
  void AddHosts(const Origins& other);

  // `prefix` came before a reading of `gpu`. Ranks may differ as long as their GPUs do.
  void AddRankOf(std::string_view prefix, int gpu, std::size_t line);

  // These refuse readings that have several origins.
  void CheckHosts() const;
  void CheckRanks() const;

 private:
  // The numbers that came before one GPU's readings.
  struct Labels {
    std::set<std::int64_t> seen;
    std::int64_t last = 0;
    std::size_t first_line = 0;
    bool repeated = false;
    bool returned = false;  // To one that another had followed.
    bool unordered = false;

    void Add(std::int64_t label, std::size_t line);
  };

  bool AreTasks(const Labels& numbers) const;

  Writer writer_;
  std::set<std::string, std::less<>> hosts_;
  std::map<int, Labels> ranks_;
  std::map<int, Labels> numbers_;  // As from `srun --label`, unless they count.
};

}  // namespace gradkv::diagnose
