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
  const auto name_of = [](const std::filesystem::path& thread) {
    std::string name;
    std::getline(std::ifstream(thread / "comm"), name);
    return name;
  };
  const std::string inherited =
      name_of("/proc/self");  // What a thread with no name of its own has.
  const auto may_call = [&](const std::filesystem::path& thread) {
    if (thread.filename() == std::to_string(gettid())) return false;
    const std::string name = name_of(thread);
    const auto starts = [&](const char* prefix) { return name.starts_with(prefix); };
    return name == inherited || (name != kThreadName && std::ranges::none_of(kLibraries, starts));
  };
  std::error_code error;
  const std::filesystem::directory_iterator threads("/proc/self/task", error);
  return error || std::ranges::any_of(threads, may_call);
}

}  // namespace gradkv
