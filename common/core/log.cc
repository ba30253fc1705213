#include "common/core/log.h"

#include <spdlog/sinks/stdout_sinks.h>

#include <memory>

#include "common/core/error.h"
#include "common/core/text.h"

namespace gradkv {

spdlog::logger& Log() {
  // Never destroyed: a store's threads may log while the program exits.
  static spdlog::logger* const logger = [] {
    auto* made = new spdlog::logger("gradkv", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    made->set_pattern("[%T.%e] [gradkv] [%l] %v");
    const std::string name = Lower(GetEnv("GRADKV_LOG").value_or("info"));
    const auto level = spdlog::level::from_str(name);
    if (level == spdlog::level::off && name != "off") {
      made->warn("GRADKV_LOG is {}. Use debug, info, warn, error or off.", Quote(name));
    } else {
      made->set_level(level);
    }
    return made;
  }();
  return *logger;
}

}  // namespace gradkv
