// Highway compiles this file once for each instruction set.
#include "common/kernels/cpu/norms.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "common/kernels/cpu/norms.cc"
#include <hwy/foreach_target.h>  // Must come before highway.h.

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace gradkv::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Two vectors at a time, so that the additions overlap.
Norms Measure(std::span<const float> values) {
  const hn::ScalableTag<double> d;
  const hn::Rebind<float, decltype(d)> narrow;
  const std::size_t lanes = hn::Lanes(d);
  auto magnitudes = hn::Zero(d);
  auto squares = hn::Zero(d);
  auto largest = hn::Zero(d);
  for (; values.size() >= 2 * lanes; values = values.subspan(2 * lanes)) {
    const auto a = hn::Abs(hn::PromoteTo(d, hn::LoadU(narrow, values.data())));
    const auto b = hn::Abs(hn::PromoteTo(d, hn::LoadU(narrow, values.data() + lanes)));
    magnitudes = magnitudes + (a + b);
    squares = squares + hn::MulAdd(a, a, b * b);
    largest = hn::Max(largest, hn::Max(a, b));
  }
  Norms norms{hn::GetLane(hn::SumOfLanes(d, magnitudes)), hn::GetLane(hn::SumOfLanes(d, squares)),
              hn::GetLane(hn::MaxOfLanes(d, largest))};
  for (const double value : values) norms.Add({std::abs(value), value * value, std::abs(value)});
  return norms;
}

}  // namespace
}  // namespace gradkv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradkv {

HWY_EXPORT(Measure);

Norms NormsOnCpu(std::span<const float> values) { return HWY_DYNAMIC_DISPATCH(Measure)(values); }

}  // namespace gradkv
#endif
