#include "common/core/affinity.h"

#include <sstream>

#include "common/core/text.h"

namespace gradkv {

OnCores::OnCores(std::string_view list) {
  if (sched_getaffinity(0, sizeof(before_), &before_) != 0) return;
  cpu_set_t wanted = {};
  for (const std::string& part : SplitList(list)) {
    std::istringstream range(part);
    std::size_t first = 0;
    std::size_t last = 0;
    char dash = 0;
    if (!(range >> first)) return;
    if (!(range >> dash >> last)) last = first;
    for (std::size_t core = first; core <= last && core < CPU_SETSIZE; ++core) {
      if (CPU_ISSET(core, &before_)) CPU_SET(core, &wanted);
    }
  }
  moved_ = sched_setaffinity(0, sizeof(wanted), &wanted) == 0;  // It refuses an empty set.
}

OnCores::~OnCores() {
  if (moved_) sched_setaffinity(0, sizeof(before_), &before_);
}

}  // namespace gradkv
