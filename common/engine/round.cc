#include "common/engine/round.h"

#include "common/core/error.h"
#include "common/optim/optimizer.h"

namespace gradkv {

std::string DescribeRound(std::string_view key, std::uint64_t round) {
  return fmt::format("round {} of {}", round, Quote(key));
}

void Round::Add(int rank, const Optimizer& optimizer, bool has_gradient, Stage stage,
                double carry) {
  if (!first_rank_) {
    first_rank_ = rank;
    optimizer_ = optimizer;
    stage_ = stage;
  } else if (stage != stage_ || (stage == Stage::kApplyAgreed && has_gradient == skipped_)) {
    throw MakeError(ErrorCode::kFailedPrecondition,
                    "ranks disagree in {}: ranks {} and {} are at different stages of a step. Wrap "
                    "the optimizer with the same arguments on every rank.",
                    DescribeRound(key_, number_), *first_rank_, rank);
  } else if (optimizer != optimizer_) {
    throw MakeError(ErrorCode::kFailedPrecondition,
                    "ranks disagree in {}: rank {} pushed with {} and rank {} with {}. Set the "
                    "same hyperparameters on every rank; a schedule that follows the loss needs "
                    "the loss averaged over ranks.",
                    DescribeRound(key_, number_), *first_rank_, Describe(optimizer_), rank,
                    Describe(optimizer));
  }
  carry_ += carry;
  if (has_gradient || stage == Stage::kApplyHeld) skipped_ = false;
}

Decision Round::Decide() const {
  using enum Decision::Action;
  if (skipped_) return {stage_ == Stage::kReduce && carry_ == 0 ? kDrop : kSkip, carry_};
  if (stage_ == Stage::kReduce) return {kHold, carry_};
  if (stage_ == Stage::kWhole) return {kApplySum};
  return {stage_ == Stage::kApplyHeld ? kApplyHeld : kApplyAgreed};
}

}  // namespace gradkv
