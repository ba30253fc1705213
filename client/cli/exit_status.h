#pragma once

namespace gradkv::cli {

enum ExitStatus : int {
  kDone = 0,
  kAboveLimit = 1,  // The imbalance is above --fail-above.
  kNoAnswer = 2,    // Bad input, or no way to answer.
};

}  // namespace gradkv::cli
