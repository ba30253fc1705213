// From rows of --query-gpu and --query-compute-apps to readings: which GPU each is about.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "client/diagnose/readers/collector.h"

namespace gradkv::diagnose {

struct Row {
  std::size_t line = 0;
  bool after_header = false;
  bool after_gap = false;  // A blank line, or some other text.

  // What says which GPU it is, if anything does.
  std::optional<int> index;
  std::string uuid;
  std::string bus;

  Report report;  // A process's row has its name, memory and time here.
  std::optional<std::int64_t> pid;

  bool names_gpu() const { return index || !uuid.empty() || !bus.empty(); }
};

class Rows {
 public:
  void AddGpu(Row row);
  void AddProcess(const Row& row);

  // At a header of --query-compute-apps, and at a row of it that is cut off.
  void StartProcesses();
  void CutProcesses();

  void Note(std::string note) { gpus_.Note(std::move(note)); }
  Readings Finish();

 private:
  int Number(const Row& row);
  void AddInOrder(Row row);
  void SettleOrder();
  void EndProcesses();
  void NextProcesses();
  void Join(Readings& readings);
  void SortByBus(Readings& readings);

  Collector gpus_{"nvidia-smi --query-gpu"};
  std::map<std::string, int> numbers_;  // By UUID and by bus id.
  std::map<int, std::string> buses_;
  int next_number_ = 0;
  bool indexed_ = false;

  // Rows that do not name their GPU wait here, until they show how many make a sample.
  std::vector<Row> waiting_;
  std::size_t rows_a_sample_ = 0;
  std::size_t position_ = 0;

  // Processes are kept under numbers of their own, since their rows may come before the GPUs'.
  Collector processes_{"nvidia-smi --query-compute-apps"};
  Snapshot listed_;
  std::vector<Row> owners_;  // By those numbers.
  std::set<std::pair<int, std::int64_t>> pids_;
  bool from_header_ = false;
  bool processes_first_ = false;
  bool stale_ = false;  // The GPUs have a later sample.
};

}  // namespace gradkv::diagnose
