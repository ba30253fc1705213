// The floor for `make bench`: two workers' gradients summed, a rule applied and their one copy of
// the weights written, with no keys, rounds or options. It shares no code with the store.
//
// The vectors are explicit, so that the floor does not depend on what a compiler vectorizes.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // A false alarm in GCC 12's AVX-512 header.
#endif

#include <cmath>
#include <cstddef>
#include <experimental/simd>

// One worker's part of one tensor. The state is private; the rest is shared memory.
struct Slice {
  const float* gradients[2];
  float* weights;
  float* state[2];
  std::size_t size;
  std::size_t ahead;  // Not zero: each array is prefetched so many values ahead.
};

namespace {

namespace stdx = std::experimental;

template <class V>
V Load(const float* from) {
  return V(from, stdx::element_aligned);
}

template <class V>
void Store(V v, float* to) {
  v.copy_to(to, stdx::element_aligned);
}

template <class V, bool kPrefetches, class Rule>
std::size_t SweepFrom(std::size_t i, Slice s, Rule rule) {
  for (; i + V::size() <= s.size; i += V::size()) {
    if constexpr (kPrefetches) {
      for (const float* const array : s.gradients) __builtin_prefetch(array + i + s.ahead);
      for (const float* const array : s.state) __builtin_prefetch(array + i + s.ahead);
      __builtin_prefetch(s.weights + i + s.ahead);
    }
    const V gradient = (Load<V>(s.gradients[0] + i) + Load<V>(s.gradients[1] + i)) * 0.5F;
    Store(rule(gradient, Load<V>(s.weights + i), s.state[0] + i, s.state[1] + i), s.weights + i);
  }
  return i;
}

template <class Rule>
void Sweep(const Slice* slices, std::size_t count, Rule rule) {
  using Wide = stdx::native_simd<float>;
  for (std::size_t k = 0; k < count; ++k) {
    const Slice& s = slices[k];
    const std::size_t done =
        s.ahead > 0 ? SweepFrom<Wide, true>(0, s, rule) : SweepFrom<Wide, false>(0, s, rule);
    SweepFrom<stdx::simd<float, stdx::simd_abi::scalar>, false>(done, s, rule);
  }
}

}  // namespace

// Each has torch.optim's defaults, apart from `lr` and SGD's momentum. Steps count from 1.
extern "C" {

void BareRMSprop(const Slice* slices, std::size_t count, float lr, int /*step*/) {
  Sweep(slices, count, [=]<class V>(V gradient, V weight, float* squares, float* /*unused*/) {
    const V v = 0.99F * Load<V>(squares) + 0.01F * gradient * gradient;
    Store(v, squares);
    return weight - lr * gradient / (stdx::sqrt(v) + 1e-8F);
  });
}

void BareSGD(const Slice* slices, std::size_t count, float lr, int /*step*/) {
  Sweep(slices, count, [=]<class V>(V gradient, V weight, float* momentum, float* /*unused*/) {
    const V m = 0.9F * Load<V>(momentum) + gradient;
    Store(m, momentum);
    return weight - lr * m;
  });
}

void BareAdamW(const Slice* slices, std::size_t count, float lr, int step) {
  const auto rate = static_cast<float>(lr / (1 - std::pow(0.9, step)));
  const auto unbias = static_cast<float>(1 / std::sqrt(1 - std::pow(0.999, step)));
  Sweep(slices, count, [=]<class V>(V gradient, V weight, float* momentum, float* squares) {
    const V m = 0.9F * Load<V>(momentum) + 0.1F * gradient;
    const V v = 0.999F * Load<V>(squares) + 0.001F * gradient * gradient;
    Store(m, momentum);
    Store(v, squares);
    return weight * (1 - lr * 0.01F) - rate * m / (stdx::sqrt(v) * unbias + 1e-8F);
  });
}

}  // extern "C"
