#include "client/diagnose/live/recorder.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <ctime>
#include <system_error>

#include "common/core/error.h"
#include "common/core/text.h"

namespace gradkv::diagnose {
namespace {

constexpr const char* kMissing = "[N/A]";

// Local time, as nvidia-smi writes it.
std::string Timestamp() {
  using std::chrono::system_clock;
  const auto now = std::chrono::floor<std::chrono::milliseconds>(system_clock::now());
  const std::time_t seconds = system_clock::to_time_t(now);
  std::tm local = {};
  localtime_r(&seconds, &local);
  std::array<char, 32> text = {};
  std::strftime(text.data(), text.size(), "%Y/%m/%d %H:%M:%S", &local);
  return fmt::format("{}.{:03}", text.data(), now.time_since_epoch().count() % 1000);
}

std::string Cell(std::optional<double> figure) {
  return figure ? fmt::format("{}", *figure) : kMissing;
}

// The format has no quoting.
std::string Cell(const std::string& name) {
  std::string cell = Printable(name);
  std::ranges::replace_if(cell, [](char c) { return c == ',' || c == ';' || c == '"'; }, ' ');
  return cell.empty() ? kMissing : cell;
}

}  // namespace

Recorder::Recorder(const std::string& path) : path_(path), file_(path) {
  Write(
      "timestamp, index, name, memory.total [MiB], memory.used [MiB], utilization.gpu [%], "
      "pcie.rx [MiB/s], pcie.tx [MiB/s]\n");
}

void Recorder::Add(const Readings& readings) {
  const std::string now = Timestamp();
  std::string rows;
  for (const Gpu& gpu : readings.gpus) {
    const Sample& last = gpu.series.last();
    rows += fmt::format("{}, {}, {}, {}, {}, {}, {}, {}\n", now, gpu.index, Cell(gpu.name),
                        Cell(gpu.total_mib), Cell(last.used_mib), Cell(last.utilization_percent),
                        Cell(last.pcie_rx_mib_s), Cell(last.pcie_tx_mib_s));
  }
  Write(rows);
}

void Recorder::Write(const std::string& text) {
  if (file_ << text << std::flush) return;
  const std::string cause = std::generic_category().message(errno);
  throw MakeError(
      ErrorCode::kInvalidArgument,
      "could not record to {}: {}. Name a file that you can write, on a disk with room.",
      Quote(path_), cause);
}

}  // namespace gradkv::diagnose
