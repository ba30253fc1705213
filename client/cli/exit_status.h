#pragma once

namespace gradkv::cli {

enum ExitStatus : int {
  kDone = 0,
  kNoAnswer = 2,  // Bad input, or no way to answer.
};

}  // namespace gradkv::cli
