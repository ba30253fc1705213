// Replaces status.cc in a build without gRPC.
#include "client/cli/status.h"
#include "gradkv/error.h"

namespace gradkv::cli {

ExitStatus RunStatus(const StatusOptions& /*options*/) {
  throw Error(ErrorCode::kUnimplemented,
              "this build has no gRPC, so it cannot talk to a server. Build it again with "
              "-DGRADKV_WITH_GRPC=ON.");
}

}  // namespace gradkv::cli
