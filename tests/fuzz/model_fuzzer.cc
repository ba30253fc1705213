// `gradkv plan FILE`: a .params file, a safetensors file or an index of shards is refused, or
// gives a plan.
#include <algorithm>
#include <charconv>

#include "client/diagnose/plan/advice.h"
#include "client/diagnose/plan/model.h"
#include "client/diagnose/plan/plan.h"
#include "common/core/limits.h"
#include "common/core/text.h"
#include "fuzz.h"
#include "gradkv/error.h"

namespace gradkv::fuzz {
namespace {

// Gives the header its length, and a hole for values up to its greatest offset. A fuzzer would
// seldom get both right.
void WriteSafetensors(const std::filesystem::path& path, std::string_view header) {
  const std::uint64_t length = header.size();
  WriteFile(path,
            std::string(reinterpret_cast<const char*>(&length), sizeof(length)).append(header));
  std::uint64_t end = 0;
  for (std::size_t at = 0; (at = header.find("]}", at + 1)) != std::string_view::npos;) {
    std::uint64_t offset = 0;
    const std::string_view digits =
        header.substr(header.find_last_not_of("0123456789", at - 1) + 1);
    std::from_chars(digits.begin(), digits.end(), offset);
    end = std::max(end, offset);
  }
  std::filesystem::resize_file(path, sizeof(length) + length + std::min(end, 1UL << 40));
}

void CheckPlan(const std::filesystem::path& path, std::size_t variety) try {
  diagnose::TrainingJob job;
  job.tensors = diagnose::ReadModel(path);
  Require(job.tensors.size() <= kMaxKeys, "a model has no more tensors than a store has keys");
  std::size_t room = diagnose::kMaxParameters;
  for (const diagnose::ModelTensor& tensor : job.tensors) {
    Require(tensor.size <= room, "a model's elements are within the limit");
    room -= tensor.size;
  }
  job.optimizer = Adam{};
  job.gpus = static_cast<int>(1 + (variety % 8));
  if (variety % 3 == 0) job.dtype = DType::kBFloat16;
  if (variety % 5 == 0) job.gpu_memory = std::size_t{16} << 30;
  const diagnose::Plan plan(std::move(job));
  Require(plan.parameters <= diagnose::kMaxParameters - room, "a plan invents no parameters");
  Require(!Advise(plan).reason.empty(), "advice has a reason");
} catch (const Error& error) {
  Require(error.code() == ErrorCode::kInvalidArgument, "a refusal blames the input", error.what());
  Require(Printable(error.what()) == error.what(), "a refusal is printable", error.what());
}

}  // namespace

void Try(std::string_view input) {
  const std::filesystem::path model = Scratch() / "model";
  WriteFile(model, input);
  if (!input.starts_with('{')) return CheckPlan(model, input.size());

  // JSON is tried as an index, whose shard is "shard", and as a header.
  WriteSafetensors(Scratch() / "shard",
                   R"({"w":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}})");
  CheckPlan(model, input.size());
  WriteSafetensors(model, input);
  CheckPlan(model, input.size());
}

}  // namespace gradkv::fuzz
