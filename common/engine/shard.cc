#include "common/engine/shard.h"

#include <algorithm>
#include <utility>

#include "common/optim/optimizer.h"

namespace gradkv {
namespace {

bool NeedsMaster(DType dtype, const Optimizer& optimizer) {
  return HasMasterWeights(optimizer) && dtype != DType::kFloat32;
}

}  // namespace

Shard::Shard(Pool& pool, DType dtype, std::size_t size, const Optimizer& optimizer)
    : pool_(&pool),
      dtype_(dtype),
      size_(size),
      value_(pool.Allocate(size * DTypeSize(dtype), Purpose::kWeights)) {
  state_ = Reserve(optimizer);
}

std::size_t Shard::BytesPerElement(DType dtype, const Optimizer& optimizer) {
  const Step step = MakeStep(optimizer, 1);
  const bool master = NeedsMaster(dtype, optimizer);
  return DTypeSize(dtype) +
         (sizeof(float) * (std::ranges::count(step.uses, true) + (master ? 1 : 0)));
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

Pass Shard::NextPass(const Optimizer& optimizer) {
  Pass pass;
  pass.step = MakeStep(optimizer, ++steps_);
  pass.step.fresh_master = steps_ == 1;
  pass.size = size_;
  pass.dtype = pass.gradient_dtype = dtype_;
  pass.weights = pass.value = value_.data();
  pass.master = reinterpret_cast<float*>(state_.master.data());
  for (std::size_t i = 0; i < kStateSlots; ++i) {
    if (!pass.step.uses[i]) continue;
    if (!state_.slots[i]) {  // Nobody extended the state beforehand.
      state_.slots[i] = pool_->Allocate(size_ * sizeof(float), Purpose::kOptimizerState);
    }
    pass.state[i] = reinterpret_cast<float*>(state_.slots[i].data());
    pass.step.fresh[i] = !std::exchange(written_[i], true);
  }
  return pass;
}

}  // namespace gradkv
