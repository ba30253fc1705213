// What the store should compute, in plain double loops that share no code with it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "gradkv/optimizer.h"
#include "gradkv/tensor.h"

namespace gradkv::conformance {

using Values = std::vector<double>;
using Bytes = std::vector<std::byte>;

// Multiples of 1/8 in [-4, 4]. Every floating dtype holds them, and fp32 sums them exactly in any
// order. They differ by position, so a shifted or repeated shard shows.
Values Pattern(std::uint64_t seed, std::size_t length);

// The distance between neighbouring values of a floating dtype around `x`.
double Spacing(double x, DType dtype);

// Rounds to nearest, ties to even.
Values Rounded(Values values, DType dtype);

// For floating dtypes. Encode rounds.
Bytes Encode(const Values& values, DType dtype);
Values Decode(const Bytes& bytes, DType dtype);

// One key, following the algorithms in torch.optim's manual and MXNet's.
class Model {
 public:
  explicit Model(Values initial) : weights(std::move(initial)) { Reset(); }

  void Reset();  // Drops the state and the step count.
  void Step(const Optimizer& optimizer, const Values& sum);

  // The same for the touched elements alone. The step counts for all.
  void StepLazily(const Optimizer& optimizer, const Values& sum, const std::vector<bool>& touched);

  Values weights;  // Never rounded.

 private:
  struct State {
    double mean = 0;
    double square = 0;
    double largest_square = 0;
    double velocity = 0;
    bool has_velocity = false;
  };

  static double Update(const SGD& rule, double w, double g, State& state);
  static double Update(const RMSProp& rule, double w, double g, State& state);
  double Update(const Adam& rule, double w, double g, State& state) const;
  double Update(const AdamW& rule, double w, double g, State& state) const;
  double Update(const AdaGrad& rule, double w, double g, State& state) const;
  static double Update(const Lion& rule, double w, double g, State& state);

  // These take the gradient unclipped, as MXNet's rules differ in when they clip.
  static double Update(const mxnet::SGD& rule, double w, double g, State& state);
  static double Update(const mxnet::RMSProp& rule, double w, double g, State& state);
  double Update(const mxnet::Adam& rule, double w, double g, State& state) const;
  static double Update(const mxnet::AdaGrad& rule, double w, double g, State& state);

  std::vector<State> state_;
  int step_ = 0;
};

}  // namespace gradkv::conformance
