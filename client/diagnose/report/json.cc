#include <cmath>
#include <cstdint>
#include <nlohmann/json.hpp>

#include "client/diagnose/report/report.h"
#include "common/core/text.h"

namespace gradkv::diagnose {
namespace {

using Json = nlohmann::ordered_json;

template <typename T>
Json OrNull(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json Whole(std::optional<double> value) {
  if (!value || !(std::abs(*value) < 0x1p63)) return nullptr;
  return static_cast<std::int64_t>(std::llround(*value));
}

Json Name(const std::string& name) { return name.empty() ? Json() : Json(Printable(name)); }

Json ToJson(const MemoryUsage& store) {
  return {{"place", Printable(store.place)},
          {"weights", store.weights},
          {"gradients", store.gradients},
          {"optimizer_state", store.optimizer_state},
          {"staging", store.staging},
          {"cached", store.cached},
          {"total", store.total},
          {"peak", store.peak}};
}

Json ToJson(const Process& process) {
  return {{"pid", OrNull(process.pid)},
          {"name", Name(process.name)},
          {"used_mib", Whole(process.used_mib)},
          {"store", process.store ? ToJson(*process.store) : Json()}};
}

Json ToJson(const Gpu& gpu) {
  const Sample& last = gpu.series.last();
  Json processes = Json::array();
  for (const Process& process : gpu.processes) processes.push_back(ToJson(process));
  return {{"index", gpu.index},
          {"name", Name(gpu.name)},
          {"used_mib", Whole(last.used_mib)},
          {"total_mib", Whole(gpu.total_mib)},
          {"allocated_mib", Whole(last.allocated_mib)},
          {"reserved_mib", Whole(last.reserved_mib)},
          {"utilization_percent", Whole(last.utilization_percent)},
          {"pcie_rx_mib_s", Whole(last.pcie_rx_mib_s)},
          {"pcie_tx_mib_s", Whole(last.pcie_tx_mib_s)},
          {"processes", std::move(processes)}};
}

Json ToJson(const Finding& finding) {
  return {{"cause", CauseName(finding.cause)},
          {"gpus", finding.gpus},
          {"evidence", Printable(finding.evidence)},
          {"fix", Printable(finding.fix)}};
}

}  // namespace

std::string FormatJson(const Readings& readings, const Diagnosis& diagnosis, bool one_line) {
  const Json ratio = diagnosis.ratio ? Json(std::round(*diagnosis.ratio * 100) / 100) : Json();
  Json all = {{"gpus", Json::array()},
              {"imbalance", {{"heaviest", OrNull(diagnosis.heaviest)}, {"ratio", ratio}}},
              {"findings", Json::array()},
              {"notes", Json::array()}};
  for (const Gpu& gpu : readings.gpus) all["gpus"].push_back(ToJson(gpu));
  for (const Finding& finding : diagnosis.findings) all["findings"].push_back(ToJson(finding));
  for (const std::string& note : readings.notes) all["notes"].push_back(Printable(note));
  return all.dump(one_line ? -1 : 2) + '\n';
}

}  // namespace gradkv::diagnose
