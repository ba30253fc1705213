// The floor for `make bench`: two workers' gradients summed, a rule applied and both workers'
// weights written, with no keys, rounds or options. It shares no code with the store.
//
// The vectors are explicit, so that the floor does not depend on what a compiler vectorizes.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // A false alarm in GCC 12's AVX-512 header.
#endif

#ifdef __AVX__
#include <immintrin.h>
#endif

#include <cmath>
#include <cstddef>
#include <experimental/simd>

// One worker's part of one tensor. The state is private; the rest is shared memory.
struct Slice {
  const float* gradients[2];
  float* weights[2];
  float* state[2];
  std::size_t size;
  std::size_t streams;  // Not zero: the second weights, which start on a line, bypass the cache.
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

template <class V, class Rule>
[[gnu::always_inline]] inline V Update(std::size_t i, const Slice& s, Rule rule) {
  const V gradient = (Load<V>(s.gradients[0] + i) + Load<V>(s.gradients[1] + i)) * 0.5F;
  const V weight = rule(gradient, Load<V>(s.weights[0] + i), s.state[0] + i, s.state[1] + i);
  Store(weight, s.weights[0] + i);
  return weight;
}

template <class V, class Rule>
std::size_t SweepFrom(std::size_t i, Slice s, Rule rule) {
  for (; i + V::size() <= s.size; i += V::size()) Store(Update<V>(i, s, rule), s.weights[1] + i);
  return i;
}

#ifdef __AVX__
// A block at a time, since streaming line by line stalls the loads that follow.
template <class V, class Rule>
std::size_t Stream(Slice s, Rule rule) {
  constexpr std::size_t kBlock = 128;
  std::size_t begin = 0;
  for (; begin + kBlock <= s.size; begin += kBlock) {
    for (std::size_t i = begin; i < begin + kBlock; i += V::size()) Update<V>(i, s, rule);
    for (std::size_t i = begin; i < begin + kBlock; i += 8) {
      _mm256_stream_ps(s.weights[1] + i, _mm256_loadu_ps(s.weights[0] + i));
    }
  }
  _mm_sfence();
  return begin;
}
#endif

template <class Rule>
void Sweep(const Slice* slices, std::size_t count, Rule rule) {
  using Wide = stdx::native_simd<float>;
  for (std::size_t k = 0; k < count; ++k) {
    std::size_t done = 0;
#ifdef __AVX__
    if (slices[k].streams != 0) done = Stream<Wide>(slices[k], rule);
#endif
    done = SweepFrom<Wide>(done, slices[k], rule);
    SweepFrom<stdx::simd<float, stdx::simd_abi::scalar>>(done, slices[k], rule);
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
