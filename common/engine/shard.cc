#include "common/engine/shard.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "common/core/error.h"
#include "common/optim/optimizer.h"

namespace gradkv {
namespace {

bool NeedsMaster(DType dtype, const Optimizer& optimizer) {
  return HasMasterWeights(optimizer) && dtype != DType::kFloat32;
}

constexpr Array ArrayOf(int state_slot) { return static_cast<Array>(state_slot + 1); }

static_assert(ArrayOf(slot::kSquares) == Array::kSquares &&
              ArrayOf(slot::kMomentum) == Array::kMomentum &&
              ArrayOf(slot::kExtra) == Array::kExtra);

auto& BufferOf(auto& state, Array array) {
  return array == Array::kMaster ? state.master : state.slots[static_cast<int>(array) - 1];
}

}  // namespace

Shard::Shard(Pool& pool, DType dtype, std::size_t size, const Optimizer& optimizer,
             bool holds_average, std::optional<Buffer> value)
    : pool_(&pool), dtype_(dtype), size_(size) {
  if (value) value_ = std::move(*value);
  if (!value) EnsureValue();
  state_ = Reserve(optimizer);
  if (holds_average) MakeRoomForAverage(DType::kFloat32);
}

void Shard::MakeRoomForAverage(DType dtype) {
  average_ = pool_->Allocate(size_ * DTypeSize(dtype), Purpose::kStaging);
  average_dtype_ = dtype;
}

void Shard::EnsureValue() {
  if (!value_) value_ = pool_->Allocate(size_ * DTypeSize(dtype_), Purpose::kWeights);
}

std::size_t Shard::BytesPerElement(DType dtype, const Optimizer& optimizer, bool holds_average) {
  const std::size_t arrays = std::ranges::count(MakeStep(optimizer, 1).uses, true) +
                             (NeedsMaster(dtype, optimizer) ? 1 : 0) + (holds_average ? 1 : 0);
  return DTypeSize(dtype) + (sizeof(float) * arrays);
}

Shard::State Shard::Reserve(const Optimizer& optimizer) const {
  const Step step = MakeStep(optimizer, 1);
  State reserved;
  for (std::size_t i = 0; i < kStateSlots; ++i) {
    if (step.uses[i] && !state_.slots[i]) {
      reserved.slots[i] = pool_->Allocate(size_ * sizeof(float), Purpose::kOptimizerState);
    }
  }
  if (NeedsMaster(dtype_, optimizer) && !state_.master) {
    reserved.master = pool_->Allocate(size_ * sizeof(float), Purpose::kWeights);
  }
  return reserved;
}

void Shard::Reset(const Optimizer& optimizer, State reserved) {
  const Step step = MakeStep(optimizer, 1);
  for (std::size_t i = 0; i < kStateSlots; ++i) {
    if (!step.uses[i] || !state_.slots[i]) state_.slots[i] = std::move(reserved.slots[i]);
  }
  if (!NeedsMaster(dtype_, optimizer) || !state_.master) state_.master = std::move(reserved.master);
  written_ = {};
  steps_ = 0;
}

void Shard::Extend(State reserved) {
  for (std::size_t i = 0; i < kStateSlots; ++i) {
    if (!state_.slots[i]) state_.slots[i] = std::move(reserved.slots[i]);
  }
}

std::pair<float*, bool> Shard::Use(Array array) {
  Buffer& buffer = BufferOf(state_, array);
  if (!buffer) {
    const Purpose purpose = array == Array::kMaster ? Purpose::kWeights : Purpose::kOptimizerState;
    buffer = pool_->Allocate(size_ * sizeof(float), purpose);
  }
  const bool fresh = !written_[static_cast<int>(array)];
  written_.set(static_cast<int>(array));
  return {reinterpret_cast<float*>(buffer.data()), fresh};
}

Pass Shard::PassTo(void* value, DType dtype) const {
  Pass pass;
  pass.size = size_;
  pass.dtype = pass.gradient_dtype = dtype;
  pass.weights = pass.value = value;
  return pass;
}

Pass Shard::CountStep(const Optimizer& optimizer) {
  Pass pass = PassTo(value_.data(), dtype_);
  pass.step = MakeStep(optimizer, steps_ + 1);
  for (int i = 0; i < kStateSlots; ++i) {
    // Before anything counts as written, since it may throw.
    if (pass.step.uses[i] && !state_.slots[i]) Extend(Reserve(optimizer));
  }
  ++steps_;
  if (NeedsMaster(dtype_, optimizer)) {
    std::tie(pass.master, pass.step.fresh_master) = Use(Array::kMaster);
  }
  for (int i = 0; i < kStateSlots; ++i) {
    if (pass.step.uses[i]) std::tie(pass.state[i], pass.step.fresh[i]) = Use(ArrayOf(i));
  }
  return pass;
}

void Shard::FillOnCpu(float* array, std::size_t size, float value) {
  std::fill_n(array, size, value);
}

Pass Shard::BeginRowRound(const RowTerms& terms, const Fill& fill) {
  if (terms.overwrites) {
    steps_ = terms.steps.value_or(steps_);
    if (terms.overwrites == Array::kValue) return PassTo(value_.data(), dtype_);
    const auto [array, fresh] = Use(terms.array());
    if (fresh) fill(array, size_, 0);
    return PassTo(array, DType::kFloat32);
  }
  Pass pass = CountStep(terms.optimizer);
  if (pass.step.fresh_master) fill(pass.master, size_, 0);  // No weight but zero will take it.
  for (int i = 0; i < kStateSlots; ++i) {
    if (!pass.step.fresh[i]) continue;
    fill(pass.state[i], size_, InitialValue(ArrayOf(i), terms.optimizer));
    // SGD's first step differs from a step from zero, and that goes by the key, not by the shard.
    pass.step.fresh[i] = steps_ == 1;
  }
  return pass;
}

const std::byte* Shard::Find(Array array) const {
  if (array == Array::kValue) return value_.data();
  if (array == Array::kAverage) return static_cast<const std::byte*>(held_);
  return written_[static_cast<int>(array)] ? BufferOf(state_, array).data() : nullptr;
}

std::optional<Pass> Shard::BeginRound(std::string_view key, Decision decision,
                                      const Optimizer& optimizer, int workers, const Fill& fill) {
  using enum Decision::Action;
  if (decision.action == kSkip) return std::nullopt;
  if (!decision.updates()) {
    norms_ = {};
    const bool had_one =
        std::exchange(held_, decision.holds() ? average_.data() : nullptr) != nullptr;
    if (decision.action == kDrop) return std::nullopt;
    Pass pass = PassTo(average_.data(), average_dtype_);
    pass.gradient_dtype = dtype_;
    pass.step = AveragingStep(workers, had_one ? decision.carry : 0);
    return pass;
  }
  if (decision.action == kApplyHeld && held_ == nullptr) {
    throw MakeError(ErrorCode::kFailedPrecondition,
                    "step of {}: no average is held for it. Reduce a gradient first.", Quote(key));
  }
  Pass pass = fill ? BeginRowRound({optimizer}, fill) : CountStep(optimizer);
  if (decision.action == kApplyHeld) {
    pass.gradient_dtype = average_dtype_;
    pass.gradients = &held_;
    pass.num_gradients = 1;
  }
  return pass;
}

void Shard::Abandon() {
  value_.Abandon();
  average_.Abandon();
  state_.master.Abandon();
  for (Buffer& buffer : state_.slots) buffer.Abandon();
}

}  // namespace gradkv
