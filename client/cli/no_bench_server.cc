// Replaces bench_server.cc in a build without gRPC.
#include "client/cli/bench_server.h"
#include "gradkv/error.h"

namespace gradkv::cli {

OwnServer StartOwnServer() {
  throw Error(ErrorCode::kUnavailable,
              "this build has no gRPC. Build it again with -DGRADKV_WITH_GRPC=ON.");
}

}  // namespace gradkv::cli
