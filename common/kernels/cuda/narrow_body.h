// The update with narrow state. Sixteen neighbouring threads take a block of it, and agree on its
// scale. On the host, where threads run one after another, the first of them does the work of all.
#pragma once

#include "common/kernels/cuda/body.h"

namespace gradkv::gpu {

inline constexpr unsigned kTeam = narrow::kBlock / 4;

#ifdef __CUDACC__
inline constexpr unsigned kFoursEach = 1;

GRADKV_RULE_FN std::uint32_t HighestOfTeam(std::uint32_t mine) {
  const unsigned team = 0xffffU << (threadIdx.x & kTeam);
  for (unsigned apart = kTeam / 2; apart > 0; apart /= 2) {
    mine = max(mine, __shfl_xor_sync(team, mine, apart));
  }
  return mine;
}
#else
inline constexpr unsigned kFoursEach = kTeam;

inline std::uint32_t HighestOfTeam(std::uint32_t mine) { return mine; }
#endif

// Four elements' state, widened. Those outside the task keep what they have.
struct NarrowState {
  Four<float> slots[kStateSlots];

  template <bool kVector>
  GRADKV_RULE_FN Four<float> Load(const UpdateTask& /*task*/, Cursor<kVector> /*at*/,
                                  int slot) const {
    return slots[slot];
  }

  template <bool kVector>
  GRADKV_RULE_FN void Store(const UpdateTask& /*task*/, Cursor<kVector> at, int slot,
                            const Four<float>& four) {
    GRADKV_UNROLL
    for (unsigned i = 0; i < 4; ++i)
      slots[slot].lane[i] = at.Has(i) ? four.lane[i] : slots[slot].lane[i];
  }
};

GRADKV_RULE_FN std::uint16_t& ScaleAt(const UpdateTask& task, int slot, std::uint64_t index) {
  return static_cast<std::uint16_t*>(
      task.state[slot])[(narrow::Padded(task.state_size) / 2) + (index / narrow::kBlock)];
}

// `index` is in the state's arrays, whose padding reads as zero.
GRADKV_RULE_FN Four<float> ReadNarrow(const UpdateTask& task, int slot, std::uint64_t index) {
  const Cursor<true> at{index, 4};
  Four<float> four;
  if (task.step.state_dtype == StateDType::kBFloat16) {
    four = at.LoadFloats(task.state[slot], DType::kBFloat16);
  } else {
    const std::uint32_t scale = ScaleAt(task, slot, index);
    four = Map<float>(at.Load<std::uint8_t>(task.state[slot]), [=](std::uint8_t code) {
      return FloatOf(narrow::FromCode(code, scale, slot));
    });
  }
  GRADKV_UNROLL
  for (unsigned i = 0; i < 4; ++i) four.lane[i] = index + i < task.state_size ? four.lane[i] : 0;
  return four;
}

// Every thread of a team must call it. Each has read the old scale before any writes the new one.
GRADKV_RULE_FN void WriteNarrow(const UpdateTask& task, int slot, std::uint64_t index,
                                const NarrowState (&mine)[kFoursEach]) {
  const narrow::Noise noise(task.step);
  const bool is_8_bit = task.step.state_dtype == StateDType::k8Bit;
  Four<std::uint16_t> rounded[kFoursEach];
  std::uint32_t highest = 0;
  GRADKV_UNROLL
  for (unsigned i = 0; i < 4 * kFoursEach; ++i) {
    const std::uint32_t bits = BitsOf(mine[i / 4].slots[slot].lane[i % 4]);
    const std::uint32_t below = noise.At(task.origin + index + i);
    const std::uint32_t kept = is_8_bit ? narrow::Round(bits, below, narrow::kLevelShift)
                                        : narrow::ToBFloat16(bits, below);
    rounded[i / 4].lane[i % 4] = static_cast<std::uint16_t>(kept);
    highest = kept > highest ? kept : highest;
  }
  const std::uint32_t scale = is_8_bit ? narrow::ScaleFor(HighestOfTeam(highest), slot) : 0;
  if (is_8_bit && index % narrow::kBlock == 0)
    ScaleAt(task, slot, index) = static_cast<std::uint16_t>(scale);
  for (unsigned four = 0; four < kFoursEach; ++four) {
    const Cursor<true> at{index + (std::uint64_t{4} * four), 4};
    Four<std::uint8_t> codes;
    GRADKV_UNROLL
    for (unsigned i = 0; i < 4; ++i) {
      const std::uint32_t bits = BitsOf(mine[four].slots[slot].lane[i]);
      codes.lane[i] =
          static_cast<std::uint8_t>(narrow::ToCode(bits, rounded[four].lane[i], scale, slot));
    }
    is_8_bit ? at.Store(codes, task.state[slot]) : at.Store(rounded[four], task.state[slot]);
  }
}

// `place` counts from the start of the task's first block.
GRADKV_RULE_FN NarrowState RunNarrowFour(const UpdateTask& task, std::uint64_t place) {
  const unsigned lead = LeadOf(task);
  NarrowState state = {};
  GRADKV_UNROLL
  for (int s = 0; s < kStateSlots; ++s) {
    if (task.step.uses[s]) state.slots[s] = ReadNarrow(task, s, task.state_begin - lead + place);
  }
  const std::uint64_t end = lead + task.size;
  const Cursor<false> at{place - lead, place < end ? end - place : 0,
                         place < lead ? static_cast<unsigned>(lead - place) : 0};
  if (task.step.rule == kSumRule) {
    const Four<float> loaded = at.Load<float>(task.gradient);
    GRADKV_UNROLL
    for (int s = 0; s < kStateSlots; ++s) state.Store(task, at, s, loaded);
  } else if (task.aligned && at.skip == 0 && at.count >= 4) {
    RunFour(task, Cursor<true>{at.index, 4}, state);
  } else {
    RunFour(task, at, state);
  }
  return state;
}

GRADKV_RULE_FN void RunNarrowTile(const UpdateTask& task, unsigned tile, unsigned thread) {
  if (thread % kFoursEach != 0) return;
  const std::uint64_t begin = std::uint64_t{tile} * kTileElements;
  const std::uint64_t padded = narrow::Padded(LeadOf(task) + task.size);
  const std::uint64_t end = begin + kTileElements < padded ? begin + kTileElements : padded;
  for (std::uint64_t place = begin + (4 * thread); place < end; place += 4 * kBlockThreads) {
    NarrowState mine[kFoursEach];
    for (unsigned i = 0; i < kFoursEach; ++i) mine[i] = RunNarrowFour(task, place + (4 * i));
    GRADKV_UNROLL
    for (int s = 0; s < kStateSlots; ++s) {
      if (task.step.uses[s]) WriteNarrow(task, s, task.state_begin - LeadOf(task) + place, mine);
    }
  }
}

}  // namespace gradkv::gpu
