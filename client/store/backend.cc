#include "gradkv/backend.h"

#include "common/core/error.h"

namespace gradkv {
namespace {

Error Lacks(std::string_view what) {
  return MakeError(ErrorCode::kUnimplemented,
                   R"(this backend has no {}. Use "local", "device" or "distributed".)", what);
}

}  // namespace

void Backend::Build(std::span<const NewKey> /*keys*/) { throw Lacks("initializers"); }

std::shared_ptr<Pending> Backend::PushRows(const RowRequest& /*request*/) { throw Lacks("rows"); }

void Backend::PullRows(const RowRequest& /*request*/) { throw Lacks("rows"); }

std::vector<Norms> Backend::AverageNorms(std::span<const KeyId> /*keys*/) { throw Lacks("stages"); }

void Backend::Drain() { throw Lacks("checkpoints"); }

std::vector<KeyProgress> Backend::Progress(std::span<const KeyId> /*keys*/) {
  throw Lacks("checkpoints");
}

}  // namespace gradkv
