#include "common/core/host_id.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "common/core/error.h"
#include "common/core/hash.h"
#include "common/core/text.h"

namespace gradkv {

// It has all that workers must share for a rendezvous on a Unix socket, so ranks that the launcher
// counts together but that are in separate containers send alone, instead of waiting for each
// other.
std::string HostId() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code unknown;
  const std::string network = std::filesystem::read_symlink("/proc/self/ns/net", unknown);
  return HashName(fmt::format("{} {} {} {}", boot.empty() ? std::to_string(gethostid()) : boot,
                              GetEnv("GRADKV_SOCKET_DIR").value_or(network), geteuid(),
                              GetEnv("GROUP_RANK").value_or("")));
}

}  // namespace gradkv
