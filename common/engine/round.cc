#include "common/engine/round.h"

#include "common/core/error.h"
#include "common/optim/optimizer.h"

namespace gradkv {

std::string DescribeRound(std::string_view key, std::uint64_t round) {
  return fmt::format("round {} of {}", round, Quote(key));
}

void Round::Add(int rank, const Optimizer& optimizer, bool has_gradient) {
  if (has_gradient) skipped_ = false;
  if (!first_rank_) {
    first_rank_ = rank;
    optimizer_ = optimizer;
  } else if (optimizer != optimizer_) {
    throw MakeError(ErrorCode::kFailedPrecondition,
                    "ranks disagree in {}: rank {} pushed with {} and rank {} with {}. Set the "
                    "same hyperparameters on every rank; a schedule that follows the loss needs "
                    "the loss averaged over ranks.",
                    DescribeRound(key_, number_), *first_rank_, Describe(optimizer_), rank,
                    Describe(optimizer));
  }
}

}  // namespace gradkv
