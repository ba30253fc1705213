// gradkv plan.
#pragma once

#include <optional>
#include <string>

#include "client/cli/exit_status.h"

namespace gradkv::cli {

struct PlanOptions {
  std::optional<std::string> params;  // "350M". Either this or the file.
  std::optional<std::string> model_file;
  int gpus = 0;
  std::string optimizer;
  std::optional<std::string> dtype;
  bool master_weights = false;
  std::string state_dtype = "fp32";
  std::optional<std::string> activations;
  std::optional<std::string> gpu_memory;
  std::optional<std::string> overhead;
  bool json = false;
};

// Throws if the options or the file are bad.
ExitStatus RunPlan(const PlanOptions& options);

}  // namespace gradkv::cli
