#pragma once

#include <memory>
#include <string>

namespace gradkv::cli {

// A gradkv-server on loopback. It ends with this object, or with the process however that ends.
struct OwnServer {
  std::string address;
  std::shared_ptr<void> process;
};

// Runs the one beside this program, or else the one on the PATH. Throws kUnavailable, and says why,
// if none starts. Call it from the main thread, before any other has started.
OwnServer StartOwnServer();

}  // namespace gradkv::cli
