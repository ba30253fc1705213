#include "common/core/thread.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <string>

namespace gradkv {

bool HasOtherThreads() {
  // The kernel cuts a name at 15 letters.
  constexpr std::array kLibraries = {"grpc",         "default-executo", "resolver-execut",
                                     "event_engine", "timer_manager",   "lifeguard",
                                     "cuda"};
  std::error_code error;
  const std::filesystem::directory_iterator threads("/proc/self/task", error);
  return error || std::ranges::any_of(threads, [&](const std::filesystem::path& thread) {
           std::string name;
           std::getline(std::ifstream(thread / "comm"), name);
           return thread.filename() != std::to_string(gettid()) && name != kThreadName &&
                  std::ranges::none_of(kLibraries, [&](auto own) { return name.starts_with(own); });
         });
}

}  // namespace gradkv
