#include "client/cli/plan.h"

#include <iostream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "client/cli/table.h"
#include "client/diagnose/plan/advice.h"
#include "client/diagnose/plan/spelling.h"
#include "common/core/bytes.h"
#include "common/core/error.h"
#include "common/core/limits.h"
#include "common/core/text.h"
#include "common/optim/optimizer.h"

namespace gradkv::cli {
namespace {

using diagnose::Advice;
using diagnose::PlacementPlan;
using diagnose::Plan;
using diagnose::StoreBytes;
using Json = nlohmann::ordered_json;

// Users report 0.5 GiB or more for NCCL's buffers. As much again is left for CUDA's context.
constexpr std::size_t kDefaultOverhead = std::size_t{1} << 30;

diagnose::TrainingJob ReadJob(const PlanOptions& options) {
  if (options.params.has_value() == options.model_file.has_value()) {
    throw Error(ErrorCode::kInvalidArgument,
                "plan needs either a model's file or a count such as --params 350M, and not both.");
  }
  if (options.gpus < 1 || options.gpus > kMaxWorkers) {
    throw MakeError(ErrorCode::kInvalidArgument, "--gpus is {}. Give a number from 1 to {}.",
                    options.gpus, kMaxWorkers);
  }
  const auto size = [](const std::optional<std::string>& text, std::string_view option) {
    return text ? std::optional(diagnose::ParseMemorySize(*text, option)) : std::nullopt;
  };
  diagnose::TrainingJob job;
  job.gpus = options.gpus;
  job.assigned = diagnose::FindAssignedOptimizer(options.optimizer);
  job.optimizer = diagnose::ParseOptimizerName(
      job.assigned == nullptr ? options.optimizer : "adamw", options.master_weights);
  SetStateDType(job.optimizer, ParseStateDType(Lower(Trim(options.state_dtype)), "--state-dtype"));
  if (job.assigned != nullptr && job.assigned->name != "Muon" &&
      job.optimizer != Optimizer(AdamW())) {
    throw MakeError(
        ErrorCode::kInvalidArgument,
        "{} keeps its state as torch.optim does. Leave out --master-weights and --state-dtype.",
        job.assigned->name);
  }
  if (options.dtype) job.dtype = diagnose::ParseTrainingDType(*options.dtype);
  job.activations = size(options.activations, "--activations");
  job.overhead = size(options.overhead, "--overhead").value_or(kDefaultOverhead);
  job.gpu_memory = size(options.gpu_memory, "--gpu-memory");
  if (job.gpu_memory == 0U) {
    throw Error(ErrorCode::kInvalidArgument, "--gpu-memory is 0. Give one GPU's, such as 24GiB.");
  }
  if (options.model_file) job.tensors = diagnose::ReadModel(*options.model_file);
  if (options.params) {
    job.tensors = {{"", diagnose::ParseParameterCount(*options.params), DType::kFloat32}};
  }
  return job;
}

std::vector<std::string> NotesOnInput(const PlanOptions& options) {
  std::vector<std::string> notes;
  if (options.model_file && diagnose::IsNamedAsShard(*options.model_file)) {
    notes.emplace_back("This file is named as one shard. For the whole model, pass its folder.");
  }
  notes.emplace_back(
      options.model_file
          ? "Every float tensor is taken to be trained, apart from aux: entries and running means "
            "and variances. A file does not say which others are frozen, tied or mere buffers."
          : "A count has no tensor sizes, so the model is taken as one trained tensor. Real ones "
            "balance as well, to within one of 64 KiB, and each adds a few KiB a worker on the "
            "host. Where only a bucket of gradients is counted, add the largest tensor's gradient "
            "to each GPU. "
            "Pass the "
            "model's file for exact figures.");
  if (options.gpu_memory && Lower(Trim(*options.gpu_memory)).ends_with("gb")) {
    notes.emplace_back("GB was read as 10^9 bytes. Cards are sold in GiB, which are 7% larger.");
  }
  return notes;
}

template <typename T>
Json OrNull(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json ToJson(const Plan& plan, const PlacementPlan& placement) {
  Json totals = Json::array();
  Json parts = Json::array();
  for (const StoreBytes& gpu : placement.gpus) {
    totals.push_back(plan.Total(placement, gpu));
    parts.push_back({{"weights", gpu.weights},
                     {"optimizer_state", gpu.optimizer_state},
                     {"staging", gpu.staging},
                     {"total", gpu.total()}});
  }
  Json json = {{"per_gpu_bytes", totals},
               {"host_bytes", placement.host_bytes},
               {"fits", OrNull(plan.Fits(placement))}};
  if (placement.server_bytes) json["server_bytes"] = *placement.server_bytes;
  json["per_gpu_gradients"] = placement.gradients;
  json["per_gpu_store"] = parts;
  return json;
}

Json ToJson(const Plan& plan, const Advice& advice) {
  Json placements = Json::object();
  for (const PlacementPlan* const placement : plan.placements()) {
    placements[std::string(placement->name)] = ToJson(plan, *placement);
  }
  return {{"placements", placements},
          {"recommended", advice.recommended != nullptr ? Json(advice.recommended->name) : Json()},
          {"reason", advice.reason},
          {"parameters", plan.parameters},
          {"keys", plan.keys.size()},
          {"each_gpu",
           {{"weights", plan.replica.weights},
            {"gradients", plan.replica.gradients},
            {"buffers", plan.replica.buffers},
            {"activations", OrNull(plan.job.activations)}}},
          {"overhead_bytes", plan.job.overhead},
          {"gpu_memory_bytes", OrNull(plan.job.gpu_memory)},
          {"notes", advice.notes},
          {"left_out", advice.left_out}};
}

std::string Counted(std::size_t count, std::string_view noun) {
  std::string digits = std::to_string(count);
  for (auto at = std::ssize(digits) - 3; at > 0; at -= 3) digits.insert(at, 1, ',');
  return fmt::format("{} {}{}", digits, noun, count == 1 ? "" : "s");
}

// Lines after the first are indented as far as `lead` is long.
std::string Wrap(std::string_view lead, const std::string& text) {
  constexpr std::size_t kWidth = 100;
  std::string done;
  std::string line(lead);
  std::istringstream words(text);
  for (std::string word; words >> word;) {
    if (line.size() + 1 + word.size() > kWidth) {
      done += line + '\n';
      line.assign(lead.size(), ' ');
    }
    if (line.size() > lead.size()) line += ' ';
    line += word;
  }
  return done + line + '\n';
}

std::string Heading(const Plan& plan, bool from_file) {
  const auto* const sgd = std::get_if<SGD>(&plan.job.optimizer);
  const StateDType state = StateDTypeOf(plan.job.optimizer);
  return Wrap(
      "",
      fmt::format(
          "{}{}, {}{}, {}{}{}, on {}{}", Counted(plan.parameters, "parameter"),
          from_file ? " in " + Counted(plan.keys.size(), "tensor") : "", plan.DTypeNames(),
          HasMasterWeights(plan.job.optimizer) ? " with master weights" : "",
          plan.job.assigned == nullptr ? RuleName(plan.job.optimizer) : plan.job.assigned->name,
          sgd != nullptr && sgd->momentum != 0 ? " with momentum" : "",
          state == StateDType::kFloat32 ? "" : fmt::format(", state in {}", StateDTypeName(state)),
          Counted(plan.job.gpus, "GPU"),
          plan.job.gpu_memory ? " of " + FormatBytes(*plan.job.gpu_memory) : ""));
}

std::string ReplicaTable(const Plan& plan) {
  const diagnose::Replica& replica = plan.replica;
  std::vector<Row> rows = {{"  weights", FormatBytes(replica.weights)}};
  if (replica.buffers > 0) rows.push_back({"  untrained buffers", FormatBytes(replica.buffers)});
  rows.push_back(
      {"  activations", plan.job.activations ? FormatBytes(replica.activations) : "not given"});
  rows.push_back({"  together", FormatBytes(replica.total())});
  return "Every GPU holds its own\n" + FormatTable(rows);
}

std::string PlacementTables(const Plan& plan) {
  const auto cell = [](std::size_t bytes) { return bytes == 0 ? "-" : FormatBytes(bytes); };
  std::vector<Row> added = {{"", "gradients", "weights", "optimizer state", "staging", "together"}};
  std::vector<Row> totals = {{"", "fullest GPU", "lightest GPU", "host", "servers"}};
  if (plan.job.gpu_memory) totals.front().insert(totals.front().end(), {"GPU needs", "fits"});
  for (const PlacementPlan* const placement : plan.placements()) {
    const std::string name = fmt::format("  {}", placement->name);
    const StoreBytes& fullest = placement->fullest();
    added.push_back({name, cell(placement->gradients), cell(fullest.weights),
                     cell(fullest.optimizer_state), cell(fullest.staging),
                     cell(placement->gradients + fullest.total())});
    totals.push_back({name, cell(plan.Total(*placement, fullest)),
                      cell(plan.Total(*placement, placement->lightest())),
                      cell(placement->host_bytes), cell(placement->server_bytes.value_or(0))});
    if (const std::optional<bool> fits = plan.Fits(*placement)) {
      totals.back().insert(totals.back().end(),
                           {cell(plan.Need(*placement)), *fits ? "yes" : "no"});
    }
  }
  const std::string allowance =
      fmt::format(" (a GPU needs {} more, for CUDA and NCCL)", FormatBytes(plan.job.overhead));
  return fmt::format("The placement adds, on the fullest GPU\n{}\nIn all{}\n{}", FormatTable(added),
                     allowance, FormatTable(totals));
}

std::string ToText(const Plan& plan, const Advice& advice, bool from_file) {
  std::string text = fmt::format("{}\n{}\n{}\n", Heading(plan, from_file), ReplicaTable(plan),
                                 PlacementTables(plan));
  text += advice.recommended != nullptr ? fmt::format("Recommended: {}\n", advice.recommended->name)
                                        : "Nothing fits\n";
  text += Wrap("  ", advice.reason) + "\nNotes\n";
  for (const std::string& note : advice.notes) text += Wrap("  - ", note);
  text += "\nLeft out\n";
  for (const std::string& item : advice.left_out) text += Wrap("  - ", item);
  return text;
}

}  // namespace

ExitStatus RunPlan(const PlanOptions& options) {
  const Plan plan(ReadJob(options));
  Advice advice = Advise(plan);
  const std::vector<std::string> first = NotesOnInput(options);
  advice.notes.insert(advice.notes.begin(), first.begin(), first.end());
  std::cout << (options.json ? ToJson(plan, advice).dump(2) + '\n'
                             : ToText(plan, advice, options.model_file.has_value()));
  return kDone;
}

}  // namespace gradkv::cli
