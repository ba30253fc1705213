// The fused pass on the CPU. Highway compiles this file once for each instruction set.
#include "common/kernels/cpu/fused_pass.h"

#include <cstdint>
#include <cstring>

#include "common/kernels/half.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "common/kernels/cpu/fused_pass.cc"
#include <hwy/foreach_target.h>  // Must come before highway.h.

#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace gradkv::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

#undef GRADKV_RULE_FN
#define GRADKV_RULE_FN HWY_INLINE
#include "common/optim/rules-inl.h"

using Floats = hn::ScalableTag<float>;
using Words = hn::RebindToSigned<Floats>;
using Halves = hn::Rebind<std::uint16_t, Floats>;
using V = hn::Vec<Floats>;
constexpr std::size_t kLanes = hn::MaxLanes(Floats());

struct Math {
  static HWY_INLINE V Splat(float value) { return hn::Set(Floats(), value); }
  static HWY_INLINE V Sqrt(V v) {
#if HWY_TARGET == HWY_SCALAR
    return V(__builtin_sqrtf(v.raw));
#else
    return hn::Sqrt(v);
#endif
  }
  static HWY_INLINE V IfLess(V a, V b, V yes, V no) { return hn::IfThenElse(a < b, yes, no); }
  static HWY_INLINE V IfEqual(V a, V b, V yes, V no) { return hn::IfThenElse(a == b, yes, no); }
};

// A format says how a vector of floats lies in memory: Tag describes its stored lanes.
struct Float32 {
  using Tag = Floats;
  static HWY_INLINE V Decode(V stored) { return stored; }
  static HWY_INLINE V Encode(V v) { return v; }
};

struct BFloat16 {
  using Tag = Halves;

  static HWY_INLINE V Decode(hn::Vec<Halves> stored) {
    return hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::PromoteTo(Words(), stored)));
  }

  // Rounds to nearest even, where Highway 1.0 truncates. The carry would turn a NaN into a number.
  static HWY_INLINE hn::Vec<Halves> Encode(V v) {
    const hn::RebindToUnsigned<Floats> du;
    const auto bits = hn::BitCast(du, Math::IfEqual(v, v, v, Math::Splat(__builtin_nanf(""))));
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(du, 1));
    const auto rounded = hn::ShiftRight<16>(bits + odd + hn::Set(du, 0x7fff));
    return hn::DemoteTo(Halves(), hn::BitCast(Words(), rounded));
  }
};

struct Float16 {
  using Tag = Halves;

#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128
  static HWY_INLINE V Decode(hn::Vec<Halves> stored) {
    std::uint16_t halves[kLanes];
    float floats[kLanes];
    hn::StoreU(stored, Halves(), halves);
    for (std::size_t i = 0; i < kLanes; ++i) floats[i] = HalfToFloat(halves[i]);
    return hn::LoadU(Floats(), floats);
  }

  static HWY_INLINE hn::Vec<Halves> Encode(V v) {
    std::uint16_t halves[kLanes];
    float floats[kLanes];
    hn::StoreU(v, Floats(), floats);
    for (std::size_t i = 0; i < kLanes; ++i) halves[i] = FloatToHalf(floats[i]);
    return hn::LoadU(Halves(), halves);
  }
#else
  using Native = hn::Rebind<hwy::float16_t, Floats>;

  static HWY_INLINE V Decode(hn::Vec<Halves> stored) {
    return hn::PromoteTo(Floats(), hn::BitCast(Native(), stored));
  }

  static HWY_INLINE hn::Vec<Halves> Encode(V v) {
    return hn::BitCast(Halves(), hn::DemoteTo(Native(), v));
  }
#endif
};

// A cursor is a vector's place in each array of a pass. The body moves whole vectors. The tail
// moves `count` elements through a padded copy, so that both run the same arithmetic.
struct Body {
  std::size_t index;

  template <class D>
  HWY_INLINE hn::Vec<D> Load(D d, const void* array) const {
    return hn::LoadU(d, static_cast<const hn::TFromD<D>*>(array) + index);
  }

  template <class D>
  HWY_INLINE void Store(hn::Vec<D> v, D d, void* array, bool stream = false) const {
    auto* const at = static_cast<hn::TFromD<D>*>(array) + index;
    constexpr std::size_t kBytes = hn::MaxLanes(D()) * sizeof(*at);
    if constexpr (kBytes >= 16) {
      if (stream && reinterpret_cast<std::uintptr_t>(at) % kBytes == 0) {
        hn::Stream(v, d, at);
        return;
      }
    }
    hn::StoreU(v, d, at);
  }
};

struct Tail {
  std::size_t index;
  std::size_t count;

  template <class D>
  HWY_INLINE hn::Vec<D> Load(D d, const void* array) const {
    using T = hn::TFromD<D>;
    T lanes[hn::MaxLanes(D())] = {};
    std::memcpy(lanes, static_cast<const T*>(array) + index, count * sizeof(T));
    return hn::LoadU(d, lanes);
  }

  template <class D>
  HWY_INLINE void Store(hn::Vec<D> v, D d, void* array, bool /*stream*/ = false) const {
    using T = hn::TFromD<D>;
    T lanes[hn::MaxLanes(D())];
    hn::StoreU(v, d, lanes);
    std::memcpy(static_cast<T*>(array) + index, lanes, count * sizeof(T));
  }
};

template <class Format, class Cursor>
HWY_INLINE auto SumGradients(const Pass& pass, Cursor at) {
  const typename Format::Tag d;
  auto sum = Format::Decode(at.Load(d, pass.gradients[0]));
  for (std::size_t i = 1; i < pass.num_gradients; ++i) {
    sum = sum + Format::Decode(at.Load(d, pass.gradients[i]));
  }
  return sum;
}

template <class D, class Cursor>
HWY_INLINE void Publish(const Pass& pass, Cursor at, D d, hn::Vec<D> result) {
  at.Store(result, d, pass.value);
  for (std::size_t i = 0; i < pass.num_outs; ++i) {
    at.Store(result, d, pass.outs[i], pass.stream_outs);
  }
}

template <class Cursor>
HWY_INLINE V LoadState(const Pass& pass, Cursor at, int slot, float initial) {
  const bool stored = pass.step.uses[slot] && !pass.step.fresh[slot];
  return stored ? at.Load(Floats(), pass.state[slot]) : Math::Splat(initial);
}

template <class Cursor>
HWY_INLINE void StoreState(const Pass& pass, Cursor at, int slot, V state) {
  if (pass.step.uses[slot]) at.Store(state, Floats(), pass.state[slot]);
}

// float32, float16 and bfloat16: sums in fp32, then applies the rule. The options are branches
// that go the same way for a whole pass, and cost nothing beside the memory traffic.
template <class Format, Rule kRule>
struct Update {
  using Tag = typename Format::Tag;

  template <class Cursor>
  static HWY_INLINE void Run(const Pass& pass, Cursor at) {
    V result = pass.gradient_dtype == DType::kFloat32   ? SumGradients<Float32>(pass, at)
               : pass.gradient_dtype == DType::kFloat16 ? SumGradients<Float16>(pass, at)
                                                        : SumGradients<BFloat16>(pass, at);
    if constexpr (kRule != Rule::kSum) {
      V weight = Format::Decode(at.Load(Tag(), pass.weights));
      if (pass.master != nullptr && !pass.step.fresh_master) {
        const V master = at.Load(Floats(), pass.master);
        weight = ChooseMaster<Math>(master, Format::Decode(Format::Encode(master)), weight);
      }
      V squares = LoadState(pass, at, slot::kSquares, pass.step.initial_squares);
      V momentum = LoadState(pass, at, slot::kMomentum, 0);
      V extra = LoadState(pass, at, slot::kExtra, 0);
      result = ApplyRule<kRule, Math>(pass.step, result, weight, squares, momentum, extra);
      StoreState(pass, at, slot::kSquares, squares);
      StoreState(pass, at, slot::kMomentum, momentum);
      StoreState(pass, at, slot::kExtra, extra);
      if (pass.master != nullptr) at.Store(result, Floats(), pass.master);
    }
    Publish(pass, at, Tag(), Format::Encode(result));
  }
};

// float64 and integers: sums in their own type.
template <typename T>
struct PlainSum {
  using Tag = hn::ScalableTag<T>;

  static HWY_INLINE hn::Vec<Tag> Decode(hn::Vec<Tag> stored) { return stored; }

  template <class Cursor>
  static HWY_INLINE void Run(const Pass& pass, Cursor at) {
    Publish(pass, at, Tag(), SumGradients<PlainSum>(pass, at));
  }
};

template <class Kernel>
HWY_NOINLINE void Sweep(const Pass& shared, std::size_t begin, std::size_t end) {
  const Pass pass = shared;  // No store can alias a local, so its fields stay in registers.
  constexpr std::size_t kWidth = hn::MaxLanes(typename Kernel::Tag());
  for (; begin + kWidth <= end; begin += kWidth) Kernel::Run(pass, Body{begin});
  if (begin < end) Kernel::Run(pass, Tail{begin, end - begin});
  if (pass.stream_outs) hwy::FlushStream();
}

using SweepFn = void (*)(const Pass&, std::size_t, std::size_t);

template <class Format>
SweepFn ChooseUpdate(Rule rule) {
  switch (rule) {
    case Rule::kSgd:
      return Sweep<Update<Format, Rule::kSgd>>;
    case Rule::kRmsProp:
      return Sweep<Update<Format, Rule::kRmsProp>>;
    case Rule::kAdam:
      return Sweep<Update<Format, Rule::kAdam>>;
    case Rule::kAdaGrad:
      return Sweep<Update<Format, Rule::kAdaGrad>>;
    case Rule::kSum:
      break;
  }
  return Sweep<Update<Format, Rule::kSum>>;
}

SweepFn ChooseSweep(const Pass& pass) {
  if (pass.dtype == DType::kFloat32) return ChooseUpdate<Float32>(pass.step.rule);
  if (pass.dtype == DType::kFloat16) return ChooseUpdate<Float16>(pass.step.rule);
  if (pass.dtype == DType::kBFloat16) return ChooseUpdate<BFloat16>(pass.step.rule);
  if (pass.dtype == DType::kFloat64) return Sweep<PlainSum<double>>;
  // Signed and unsigned integers add to the same bits, and unsigned ones may wrap.
  switch (DTypeSize(pass.dtype)) {
    case 1:
      return Sweep<PlainSum<std::uint8_t>>;
    case 2:
      return Sweep<PlainSum<std::uint16_t>>;
    case 4:
      return Sweep<PlainSum<std::uint32_t>>;
    default:
      return Sweep<PlainSum<std::uint64_t>>;
  }
}

void RunPass(const Pass& pass, std::size_t begin, std::size_t end) {
  ChooseSweep(pass)(pass, begin, end);
}

const char* TargetName() { return hwy::TargetName(HWY_TARGET); }

}  // namespace
}  // namespace gradkv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradkv {

HWY_EXPORT(RunPass);
HWY_EXPORT(TargetName);

void RunPassOnCpu(const Pass& pass, std::size_t begin, std::size_t end) {
  HWY_DYNAMIC_DISPATCH(RunPass)(pass, begin, end);
}

std::string_view CpuTargetName() { return HWY_DYNAMIC_DISPATCH(TargetName)(); }

}  // namespace gradkv
#endif
