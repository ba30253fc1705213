// What one thread of each GPU kernel does. nvcc compiles it for the GPU, and the host's compiler
// for the emulated devices. No thread waits for another, so they may run in any order.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "common/kernels/cuda/launch.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define GRADKV_RULE_FN __device__ __forceinline__
#define GRADKV_UNROLL _Pragma("unroll")
#else
#include <bit>

#include "common/kernels/half.h"
#define GRADKV_RULE_FN inline
#define GRADKV_UNROLL
#endif

namespace gradkv::gpu {

#include "common/optim/rules-inl.h"

struct Math {
  static GRADKV_RULE_FN float Splat(float value) { return value; }
  static GRADKV_RULE_FN float Sqrt(float v) { return sqrtf(v); }
  static GRADKV_RULE_FN float IfLess(float a, float b, float yes, float no) {
    return a < b ? yes : no;
  }
  static GRADKV_RULE_FN float IfEqual(float a, float b, float yes, float no) {
    return a == b ? yes : no;
  }
};

#ifdef __CUDACC__
GRADKV_RULE_FN std::uint32_t BitsOf(float value) { return __float_as_uint(value); }
GRADKV_RULE_FN float FloatOf(std::uint32_t bits) { return __uint_as_float(bits); }

GRADKV_RULE_FN float Widen(std::uint16_t bits, bool half) {
  return half ? __half2float(__ushort_as_half(bits)) : __uint_as_float(std::uint32_t{bits} << 16U);
}

GRADKV_RULE_FN std::uint16_t Narrow(float value, bool half) {
  return half ? __half_as_ushort(__float2half_rn(value))
              : __bfloat16_as_ushort(__float2bfloat16_rn(value));
}
#else
inline std::uint32_t BitsOf(float value) { return std::bit_cast<std::uint32_t>(value); }
inline float FloatOf(std::uint32_t bits) { return std::bit_cast<float>(bits); }

inline float Widen(std::uint16_t bits, bool half) {
  return half ? HalfToFloat(bits) : std::bit_cast<float>(std::uint32_t{bits} << 16U);
}

inline std::uint16_t Narrow(float value, bool half) {
  if (half) return FloatToHalf(value);
  const std::uint32_t bits = BitsOf(value);
  if (std::isnan(value)) return 0x7fc0;
  return static_cast<std::uint16_t>((bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U);
}
#endif

template <typename T>
struct alignas(4 * sizeof(T)) Four {
  T lane[4];
};

template <typename To, typename From, typename Convert>
GRADKV_RULE_FN Four<To> Map(const Four<From>& from, Convert convert) {
  return {{static_cast<To>(convert(from.lane[0])), static_cast<To>(convert(from.lane[1])),
           static_cast<To>(convert(from.lane[2])), static_cast<To>(convert(from.lane[3]))}};
}

// A thread's four elements in each array of a task. kVector moves them with one instruction;
// otherwise they go one by one, from `skip` up to `count`.
template <bool kVector>
struct Cursor {
  std::uint64_t index;
  std::uint64_t count;
  unsigned skip = 0;  // If it is not 0, `index` may have wrapped below 0.

  GRADKV_RULE_FN bool Has(unsigned lane) const { return kVector || (lane >= skip && lane < count); }

  template <typename T>
  GRADKV_RULE_FN Four<T> Load(const void* array) const {
    if constexpr (kVector) {
      return *reinterpret_cast<const Four<T>*>(static_cast<const T*>(array) + index);
    } else {
      Four<T> four = {};
      GRADKV_UNROLL
      for (unsigned i = 0; i < 4; ++i) {
        if (Has(i)) four.lane[i] = static_cast<const T*>(array)[index + i];
      }
      return four;
    }
  }

  template <typename T>
  GRADKV_RULE_FN void Store(const Four<T>& four, void* array) const {
    if constexpr (kVector) {
      *reinterpret_cast<Four<T>*>(static_cast<T*>(array) + index) = four;
    } else {
      GRADKV_UNROLL
      for (unsigned i = 0; i < 4; ++i) {
        if (Has(i)) static_cast<T*>(array)[index + i] = four.lane[i];
      }
    }
  }

  GRADKV_RULE_FN Four<float> LoadFloats(const void* array, DType dtype) const {
    if (dtype == DType::kFloat32) return Load<float>(array);
    return Map<float>(Load<std::uint16_t>(array),
                      [=](std::uint16_t bits) { return Widen(bits, dtype == DType::kFloat16); });
  }

  GRADKV_RULE_FN void StoreFloats(const Four<float>& four, void* array, DType dtype) const {
    if (dtype == DType::kFloat32) return Store(four, array);
    Store(Map<std::uint16_t>(four, [=](float v) { return Narrow(v, dtype == DType::kFloat16); }),
          array);
  }
};

// Where a thread's state is: in float32 arrays. narrow_body.h has the other kind.
struct WideState {
  template <bool kVector>
  GRADKV_RULE_FN Four<float> Load(const UpdateTask& task, Cursor<kVector> at, int slot) const {
    return at.template Load<float>(task.state[slot]);
  }

  template <bool kVector>
  GRADKV_RULE_FN void Store(const UpdateTask& task, Cursor<kVector> at, int slot,
                            const Four<float>& four) const {
    at.Store(four, task.state[slot]);
  }
};

// Every load comes before the first store, so all are in flight together, and an out may be the
// gradient or the weights.
template <class Rule, bool kVector, class Home>
GRADKV_RULE_FN Four<float> Apply(const UpdateTask& task, Cursor<kVector> at, Four<float> sum,
                                 Home& home) {
  const Step& step = task.step;
  Four<float> weight = at.LoadFloats(task.weights, task.dtype);
  Four<float> state[kStateSlots];
  GRADKV_UNROLL
  for (int s = 0; s < kStateSlots; ++s) {
    const float initial = s == slot::kSquares ? step.initial_squares : 0;
    state[s] = step.uses[s] && !step.fresh[s] ? home.Load(task, at, s)
                                              : Four<float>{{initial, initial, initial, initial}};
  }
  if (task.master != nullptr && !step.fresh_master) {
    const Four<float> master = at.template Load<float>(task.master);
    const bool half = task.dtype == DType::kFloat16;
    GRADKV_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float rounded = Widen(Narrow(master.lane[i], half), half);
      weight.lane[i] = ChooseMaster<Math>(master.lane[i], rounded, weight.lane[i]);
    }
  }
  GRADKV_UNROLL
  for (int i = 0; i < 4; ++i) {
    State<float> own{state[slot::kSquares].lane[i], state[slot::kMomentum].lane[i],
                     state[slot::kExtra].lane[i]};
    weight.lane[i] = Rule::template Apply<Math>(step, sum.lane[i], weight.lane[i], own);
    state[slot::kSquares].lane[i] = own.squares;
    state[slot::kMomentum].lane[i] = own.momentum;
    state[slot::kExtra].lane[i] = own.extra;
  }
  GRADKV_UNROLL
  for (int s = 0; s < kStateSlots; ++s) {
    if (step.uses[s]) home.Store(task, at, s, state[s]);
  }
  if (task.master != nullptr) at.Store(weight, task.master);
  return weight;
}

template <bool kVector, class Home, class... Rule>
GRADKV_RULE_FN Four<float> ApplyRow(const UpdateTask& task, Cursor<kVector> at, Four<float> result,
                                    Home& home, RuleTable<SumRule, Rule...> /*rows*/) {
  unsigned row = kSumRule;
  (void)((task.step.rule == ++row && (result = Apply<Rule>(task, at, result, home), true)) || ...);
  return result;
}

template <bool kVector, class Home = WideState>
GRADKV_RULE_FN void RunFour(const UpdateTask& task, Cursor<kVector> at, Home&& home = {}) {
  const Four<float> result =
      ApplyRow(task, at, at.LoadFloats(task.gradient, task.gradient_dtype), home, Rules());
  at.StoreFloats(result, task.value, task.dtype);
  if (task.out != nullptr) at.StoreFloats(result, task.out, task.dtype);
}

GRADKV_RULE_FN DType FloatsOf(Lane lane) {
  if (lane == Lane::kBits32) return DType::kFloat32;
  return lane == Lane::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
}

template <bool kVector>
GRADKV_RULE_FN void RunFour(const MoveTask& task, Cursor<kVector> at) {
  const auto same = [](std::uint32_t bits) { return bits; };
  Four<std::uint32_t> bits = {};
  if (task.from_lane == Lane::kBits32) {
    bits = at.template Load<std::uint32_t>(task.from);
  } else if (task.from_lane == Lane::kBits16) {
    bits = Map<std::uint32_t>(at.template Load<std::uint16_t>(task.from), same);
  } else if (task.from_lane == Lane::kBits8) {
    bits = Map<std::uint32_t>(at.template Load<std::uint8_t>(task.from), same);
  } else if (task.from_lane != Lane::kZero) {
    const DType dtype = FloatsOf(task.from_lane);
    bits = Map<std::uint32_t>(at.LoadFloats(task.from, dtype), [](float v) { return BitsOf(v); });
  }
  if (task.to_lane == Lane::kBits32) {
    at.Store(bits, task.to);
  } else if (task.to_lane == Lane::kBits16) {
    at.Store(Map<std::uint16_t>(bits, same), task.to);
  } else if (task.to_lane == Lane::kBits8) {
    at.Store(Map<std::uint8_t>(bits, same), task.to);
  } else {
    const DType dtype = FloatsOf(task.to_lane);
    at.StoreFloats(Map<float>(bits, [](std::uint32_t b) { return FloatOf(b); }), task.to, dtype);
  }
}

// The last task that starts at or before `block`.
template <typename Task, unsigned kTasks>
GRADKV_RULE_FN unsigned FindTask(const Launch<Task, kTasks>& launch, unsigned block) {
  unsigned low = 0;
  for (unsigned high = launch.count; high - low > 1;) {
    const unsigned middle = (low + high) / 2;
    if (launch.first_block[middle] <= block) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

// Every thread of a block must call the next two. They join their threads' results, and add those
// to the task's in few steps. That order varies on a GPU, which only the norms' last bits show.
GRADKV_RULE_FN void AddNorms(const MoveTask& task, std::uint64_t first, std::uint64_t end) {
  const DType dtype = FloatsOf(task.from_lane);
  Norms mine;
  for (std::uint64_t i = first; i < end; i += 4 * kBlockThreads) {
    const Four<float> four = task.aligned && i + 4 <= end
                                 ? Cursor<true>{i, 4}.LoadFloats(task.from, dtype)
                                 : Cursor<false>{i, end - i}.LoadFloats(task.from, dtype);
    GRADKV_UNROLL
    for (const float value : four.lane) {
      const double magnitude = fabsf(value);
      mine.magnitudes += magnitude;
      mine.squares += magnitude * magnitude;
      mine.largest = fmax(mine.largest, magnitude);
    }
  }
  auto* const total = static_cast<Norms*>(task.to);
#ifdef __CUDACC__
  const auto join = [&](unsigned threads) {
    for (unsigned apart = threads / 2; apart > 0; apart /= 2) {
      mine.magnitudes += __shfl_down_sync(~0U, mine.magnitudes, apart);
      mine.squares += __shfl_down_sync(~0U, mine.squares, apart);
      mine.largest = fmax(mine.largest, __shfl_down_sync(~0U, mine.largest, apart));
    }
  };
  constexpr unsigned kWarps = kBlockThreads / 32;
  __shared__ double3 of_warps[kWarps];
  join(32);
  if (threadIdx.x % 32 == 0) {
    of_warps[threadIdx.x / 32] = {mine.magnitudes, mine.squares, mine.largest};
  }
  __syncthreads();
  if (threadIdx.x >= 32) return;
  const double3 theirs = of_warps[threadIdx.x % kWarps];
  mine = {theirs.x, theirs.y, theirs.z};
  join(kWarps);
  if (threadIdx.x != 0) return;
  atomicAdd(&total->magnitudes, mine.magnitudes);
  atomicAdd(&total->squares, mine.squares);
  // Positive doubles are in the order of their bits.
  atomicMax(reinterpret_cast<long long*>(&total->largest), __double_as_longlong(mine.largest));
#else
  total->Add(mine);
#endif
}

// The sum of SplitMix64 of each element and its place, so that the order of the additions is free.
GRADKV_RULE_FN void AddDigest(const MoveTask& task, std::uint64_t first, std::uint64_t end) {
  unsigned long long mine = 0;  // NOLINT(google-runtime-int): CUDA's type for atomics.
  for (std::uint64_t i = first; i < end; i += kBlockThreads) {
    std::uint64_t bits = (i + 1) * 0x9e3779b97f4a7c15U;
    if (task.from_lane == Lane::kBits32) {
      bits += static_cast<const std::uint32_t*>(task.from)[i];
    } else {
      bits += static_cast<const std::uint8_t*>(task.from)[i];
    }
    bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111ebU;
    mine += bits ^ (bits >> 31U);
  }
#ifdef __CUDACC__
  for (unsigned apart = 16; apart > 0; apart /= 2) mine += __shfl_down_sync(~0U, mine, apart);
  if (threadIdx.x % 32 == 0) atomicAdd(static_cast<unsigned long long*>(task.to), mine);
#else
  *static_cast<std::uint64_t*>(task.to) += mine;
#endif
}

GRADKV_RULE_FN bool IsNeedless(const MoveTask& task) {
  return task.unless_equal != nullptr && task.unless_equal[0] == task.unless_equal[1];
}

// Neighbouring threads take neighbouring elements, so a warp's loads are contiguous.
template <typename Task>
GRADKV_RULE_FN void RunTile(const Task& task, unsigned tile, unsigned thread) {
  const std::uint64_t begin = std::uint64_t{tile} * kTileElements;
  const std::uint64_t end = begin + kTileElements < task.size ? begin + kTileElements : task.size;
  if constexpr (std::is_same_v<Task, MoveTask>) {
    if (IsNeedless(task)) return;
    if (task.to_lane == Lane::kNorms) return AddNorms(task, begin + (4 * thread), end);
    if (task.to_lane == Lane::kDigest) return AddDigest(task, begin + thread, end);
  }
  for (std::uint64_t i = begin + (4 * thread); i < end; i += 4 * kBlockThreads) {
    if (task.aligned && i + 4 <= end) {
      RunFour(task, Cursor<true>{i, 4});
    } else {
      RunFour(task, Cursor<false>{i, end - i});
    }
  }
}

}  // namespace gradkv::gpu
