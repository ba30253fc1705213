#include "common/engine/shard.h"

#include <algorithm>
#include <bit>
#include <tuple>
#include <utility>

#include "common/core/error.h"
#include "common/optim/narrow_state.h"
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
  return array == Array::kMaster ? state.master : state.slots[SlotOf(array)];
}

}  // namespace

Shard::Shard(Pool& pool, DType dtype, std::size_t size, const Optimizer& optimizer, Role role,
             std::optional<Buffer> value)
    : pool_(&pool), dtype_(dtype), size_(size), role_(role), rule_(optimizer) {
  if (value) value_ = std::move(*value);
  if (!value) EnsureValue();
  state_ = Reserve(optimizer);
  if (role.holds_average) MakeRoomForAverage(DType::kFloat32);
}

void Shard::MakeRoomForAverage(DType dtype) {
  average_ = pool_->Allocate(size_ * DTypeSize(dtype), Purpose::kStaging);
  average_dtype_ = dtype;
}

void Shard::EnsureValue() {
  const Purpose purpose = role_.is_state ? Purpose::kOptimizerState : Purpose::kWeights;
  if (!value_) value_ = pool_->Allocate(size_ * DTypeSize(dtype_), purpose);
}

std::size_t Shard::StateBytes(const Optimizer& optimizer, std::size_t size) {
  return std::ranges::count(MakeStep(optimizer, 1).uses, true) *
         narrow::ArrayBytes(StateDTypeOf(optimizer), size);
}

std::size_t Shard::MasterBytes(DType dtype, const Optimizer& optimizer, std::size_t size) {
  return NeedsMaster(dtype, optimizer) ? size * sizeof(float) : 0;
}

std::size_t Shard::BytesOf(Array array, const Optimizer& rule) const {
  if (array != Array::kSquares || !IsRowWise(rule)) {
    return narrow::ArrayBytes(FormatOf(array, StateDTypeOf(rule)), size_);
  }
  if (role_.row_width == 0) {
    throw Error(ErrorCode::kInvalidArgument,
                "row-wise Adagrad is for gradkv.torch's tables in host memory or on servers. Leave "
                "out the table's store=.");
  }
  return RowsStartingIn(role_.origin, size_, role_.row_width) * sizeof(float);
}

Shard::State Shard::Reserve(const Optimizer& optimizer) const {
  const Step step = MakeStep(optimizer, 1);
  const std::size_t bytes = BytesOf(Array::kSquares, optimizer);
  State reserved;
  for (std::size_t i = 0; i < kStateSlots; ++i) {
    if (step.uses[i] && (!state_.slots[i] || state_.slots[i].size() != bytes)) {
      reserved.slots[i] = pool_->Allocate(bytes, Purpose::kOptimizerState);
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
    if (!step.uses[i] || reserved.slots[i]) state_.slots[i] = std::move(reserved.slots[i]);
  }
  if (!NeedsMaster(dtype_, optimizer) || !state_.master) state_.master = std::move(reserved.master);
  rule_ = optimizer;
  written_ = {};
  steps_ = 0;
}

void Shard::Extend(State reserved) {
  for (std::size_t i = 0; i < kStateSlots; ++i) {
    const bool fits = reserved.slots[i].size() == BytesOf(ArrayOf(static_cast<int>(i)), rule_);
    if (!state_.slots[i] && fits) state_.slots[i] = std::move(reserved.slots[i]);
  }
}

std::pair<void*, bool> Shard::Use(Array array) {
  Buffer& buffer = BufferOf(state_, array);
  if (!buffer) {
    const Purpose purpose = array == Array::kMaster ? Purpose::kWeights : Purpose::kOptimizerState;
    buffer = pool_->Allocate(BytesOf(array, rule_), purpose);
  }
  const bool fresh = !written_[static_cast<int>(array)];
  written_.set(static_cast<int>(array));
  return {buffer.data(), fresh};
}

Pass Shard::PassTo(void* value, DType dtype) const {
  Pass pass;
  pass.size = pass.state_size = size_;
  pass.origin = role_.origin;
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
    const auto [master, fresh] = Use(Array::kMaster);
    pass.master = static_cast<float*>(master);
    pass.step.fresh_master = fresh;
  }
  for (int i = 0; i < kStateSlots; ++i) {
    if (pass.step.uses[i]) std::tie(pass.state[i], pass.step.fresh[i]) = Use(ArrayOf(i));
  }
  return pass;
}

void Shard::FillOnCpu(float* array, std::size_t size, float value) {
  std::fill_n(array, size, value);
}

// A narrow array of equal numbers is words that repeat, and so are its scales.
void Shard::FillArray(Array array, float value, const Fill& fill) const {
  const Buffer& buffer = BufferOf(state_, array);
  const auto repeat = [&](std::size_t begin, std::size_t end, std::uint32_t word) {
    fill(reinterpret_cast<float*>(buffer.data() + begin), (end - begin) / sizeof(float),
         std::bit_cast<float>(word));
  };
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const StateDType format = FormatOf(array, StateDTypeOf(rule_));
  if (format == StateDType::kFloat32) return repeat(0, buffer.size(), bits);
  if (format == StateDType::kBFloat16) return repeat(0, buffer.size(), (bits >> 16U) * 0x10001U);
  const std::uint32_t level = bits >> narrow::kLevelShift;
  const std::uint32_t scale = narrow::ScaleFor(level, SlotOf(array));
  repeat(0, narrow::Padded(size_), (level - scale) * 0x1010101U);
  repeat(narrow::Padded(size_), buffer.size(), scale * 0x10001U);
}

Pass Shard::BeginRowRound(const RowTerms& terms, const Fill& fill) {
  if (terms.overwrites) {
    steps_ = terms.steps.value_or(steps_);
    if (terms.overwrites == Array::kValue) return PassTo(value_.data(), dtype_);
    const auto [array, fresh] = Use(terms.array());
    if (fresh) FillArray(terms.array(), InitialValue(terms.array(), rule_), fill);
    Pass pass = PassTo(array, DType::kFloat32);
    pass.row_width = View(terms.array()).row_width;
    pass.step.state_dtype = FormatOf(terms.array(), StateDTypeOf(rule_));
    if (pass.step.state_dtype != StateDType::kFloat32) {
      pass.step.uses[SlotOf(terms.array())] = true;
      pass.state[SlotOf(terms.array())] = array;
    }
    return pass;
  }
  Pass pass = CountStep(terms.optimizer);
  if (IsRowWise(rule_)) pass.row_width = role_.row_width;
  if (pass.step.fresh_master) fill(pass.master, size_, 0);  // No weight but zero will take it.
  for (int i = 0; i < kStateSlots; ++i) {
    if (!pass.step.fresh[i]) continue;
    FillArray(ArrayOf(i), InitialValue(ArrayOf(i), terms.optimizer), fill);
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

StoredArray Shard::View(Array array) const {
  const bool by_row = array == Array::kSquares && IsRowWise(rule_);
  return {Find(array),
          array,
          dtype_,
          StateDTypeOf(rule_),
          size_,
          role_.origin,
          by_row ? role_.row_width : 0};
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
  if (IsRowWise(rule_)) {
    throw MakeError(ErrorCode::kInvalidArgument, "{} is under row-wise Adagrad. Push rows.",
                    Quote(key));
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
