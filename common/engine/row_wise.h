// Row-wise Adagrad. It is the one rule that needs a whole row, so it cannot be a kernel of the
// pass.
#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "common/engine/rows.h"

namespace gradkv {

// Calls use(pass, begin) with the pass of the shard that has the run, and where it begins there.
using PassUser = std::function<void(const Pass&, std::size_t)>;
using WithPass = std::function<void(const RunMerger::Merged&, const PassUser&)>;

// A row may be several runs, in several shards. Under kSumRule the runs overwrite the rows' state.
void RunRowWise(std::span<const RunMerger::Merged> runs, const WithPass& with_pass);

}  // namespace gradkv
