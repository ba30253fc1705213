#include "model.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <type_traits>
#include <variant>

namespace gradkv::conformance {
namespace {

constexpr double kInf = std::numeric_limits<double>::infinity();

struct Format {
  int fraction_bits;
  int min_exponent;
  int max_exponent;
};

Format FormatOf(DType dtype) {
  if (dtype == DType::kFloat16) return {10, -14, 15};
  if (dtype == DType::kBFloat16) return {7, -126, 127};
  if (dtype == DType::kFloat32) return {23, -126, 127};
  if (dtype == DType::kFloat64) return {52, -1022, 1023};
  throw std::logic_error("not a floating dtype");
}

double Round(double x, DType dtype) {
  if (!std::isfinite(x) || x == 0) return x;
  const double spacing = Spacing(x, dtype);
  const double rounded = std::nearbyint(x / spacing) * spacing;
  return std::ilogb(rounded) > FormatOf(dtype).max_exponent ? std::copysign(kInf, x) : rounded;
}

std::uint16_t ToFloat16(double unrounded) {
  const double x = Round(unrounded, DType::kFloat16);
  const int sign = std::signbit(x) ? 0x8000 : 0;
  if (std::isnan(x)) return 0x7e00;
  if (std::isinf(x)) return static_cast<std::uint16_t>(sign | 0x7c00);
  // A normal number's leading 1 carries into the exponent field, which makes up the bias of 15.
  const int exponent = std::max(std::ilogb(x), -14) + 14;
  const int steps = static_cast<int>(std::abs(x) / Spacing(x, DType::kFloat16));
  return static_cast<std::uint16_t>(sign | ((exponent << 10) + steps));
}

double FromFloat16(std::uint16_t bits) {
  const double sign = (bits & 0x8000) != 0 ? -1 : 1;
  const int exponent = (bits >> 10) & 31;
  const int fraction = bits & 1023;
  if (exponent == 31) return fraction == 0 ? sign * kInf : std::nan("");
  return sign *
         (exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25));
}

std::uint16_t ToBFloat16(double x) {
  const auto exact = static_cast<float>(Round(x, DType::kBFloat16));
  return static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(exact) >> 16);
}

double FromBFloat16(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

template <typename T, typename Convert>
Bytes Pack(const Values& values, Convert convert) {
  Bytes bytes(values.size() * sizeof(T));
  for (std::size_t i = 0; i < values.size(); ++i) {
    const T element = convert(values[i]);
    std::memcpy(&bytes[i * sizeof(T)], &element, sizeof(T));
  }
  return bytes;
}

template <typename T, typename Convert>
Values Unpack(const Bytes& bytes, Convert convert) {
  Values values(bytes.size() / sizeof(T));
  for (std::size_t i = 0; i < values.size(); ++i) {
    T element{};
    std::memcpy(&element, &bytes[i * sizeof(T)], sizeof(T));
    values[i] = convert(element);
  }
  return values;
}

// PyTorch skips a zero decay, which matters once a weight is infinite.
double Decayed(double g, double w, double decay) { return decay == 0 ? g : g + (decay * w); }

double Blend(double average, double sample, double keep) {
  return (keep * average) + ((1 - keep) * sample);
}

double Clipped(double x, double limit) { return std::abs(x) > limit ? std::copysign(limit, x) : x; }

}  // namespace

Values Pattern(std::uint64_t seed, std::size_t length) {
  Values values(length);
  for (std::size_t i = 0; i < length; ++i) {
    std::uint64_t hash = (((seed + 1) * 0x9e3779b97f4a7c15) + i) * 0xbf58476d1ce4e5b9;
    hash = (hash ^ (hash >> 29)) * 0x94d049bb133111eb;
    values[i] = (static_cast<double>((hash >> 32) % 65) - 32) / 8;
  }
  return values;
}

double Spacing(double x, DType dtype) {
  const Format format = FormatOf(dtype);
  return std::ldexp(1.0, std::max(std::ilogb(x), format.min_exponent) - format.fraction_bits);
}

Values Rounded(Values values, DType dtype) {
  for (double& x : values) x = Round(x, dtype);
  return values;
}

Bytes Encode(const Values& values, DType dtype) {
  if (dtype == DType::kFloat16) return Pack<std::uint16_t>(values, ToFloat16);
  if (dtype == DType::kBFloat16) return Pack<std::uint16_t>(values, ToBFloat16);
  if (dtype == DType::kFloat32)
    return Pack<float>(values, [](double x) { return static_cast<float>(x); });
  if (dtype == DType::kFloat64) return Pack<double>(values, [](double x) { return x; });
  throw std::logic_error("not a floating dtype");
}

Values Decode(const Bytes& bytes, DType dtype) {
  if (dtype == DType::kFloat16) return Unpack<std::uint16_t>(bytes, FromFloat16);
  if (dtype == DType::kBFloat16) return Unpack<std::uint16_t>(bytes, FromBFloat16);
  if (dtype == DType::kFloat32) return Unpack<float>(bytes, [](float x) { return double{x}; });
  if (dtype == DType::kFloat64) return Unpack<double>(bytes, [](double x) { return x; });
  throw std::logic_error("not a floating dtype");
}

void Model::Reset() {
  state_.assign(weights.size(), State{});
  step_ = 0;
}

void Model::Step(const Optimizer& optimizer, const Values& sum) {
  ++step_;
  std::visit(
      [&]<typename Rule>(const Rule& rule) {
        if constexpr (std::is_same_v<Rule, Sum>) {
          weights = sum;
        } else if constexpr (!requires { rule.maximize; }) {
          for (std::size_t i = 0; i < weights.size(); ++i) {
            weights[i] = Update(rule, weights[i], sum[i] * rule.rescale_grad, state_[i]);
          }
        } else {
          for (std::size_t i = 0; i < weights.size(); ++i) {
            const double g = Clipped(sum[i] * rule.rescale_grad, rule.clip_gradient);
            weights[i] = Update(rule, weights[i], rule.maximize ? -g : g, state_[i]);
          }
        }
      },
      optimizer);
}

void Model::StepLazily(const Optimizer& optimizer, const Values& sum,
                       const std::vector<bool>& touched) {
  const Model before = *this;
  Step(optimizer, sum);
  const auto* const adagrad = std::get_if<AdaGrad>(&optimizer);
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (touched[i]) continue;
    weights[i] = before.weights[i];
    state_[i] = before.state_[i];
    if (step_ > 1) continue;
    state_[i].has_velocity = true;  // As in torch, where the key's first step makes all its state.
    if (adagrad != nullptr) state_[i].square = adagrad->initial_accumulator_value;
  }
}

double Model::Update(const SGD& rule, double w, double g, State& state) {
  g = Decayed(g, w, rule.weight_decay);
  if (rule.momentum != 0) {
    state.velocity =
        state.has_velocity ? (rule.momentum * state.velocity) + ((1 - rule.dampening) * g) : g;
    state.has_velocity = true;
    g = rule.nesterov ? g + (rule.momentum * state.velocity) : state.velocity;
  }
  return w - (rule.lr * g);
}

double Model::Update(const RMSProp& rule, double w, double g, State& state) {
  g = Decayed(g, w, rule.weight_decay);
  state.square = Blend(state.square, g * g, rule.alpha);
  if (rule.centered) state.mean = Blend(state.mean, g, rule.alpha);
  const double direction = g / (std::sqrt(state.square - (state.mean * state.mean)) + rule.eps);
  if (rule.momentum == 0) return w - (rule.lr * direction);
  state.velocity = (rule.momentum * state.velocity) + direction;
  return w - (rule.lr * state.velocity);
}

double Model::Update(const Adam& rule, double w, double g, State& state) const {
  g = Decayed(g, w, rule.weight_decay);
  state.mean = Blend(state.mean, g, rule.beta1);
  state.square = Blend(state.square, g * g, rule.beta2);
  if (rule.amsgrad) state.largest_square = std::max(state.square, state.largest_square);
  const double mean = state.mean / (1 - std::pow(rule.beta1, step_));
  const double square =
      (rule.amsgrad ? state.largest_square : state.square) / (1 - std::pow(rule.beta2, step_));
  return w - (rule.lr * mean / (std::sqrt(square) + rule.eps));
}

double Model::Update(const AdamW& rule, double w, double g, State& state) const {
  const Adam adam{.lr = rule.lr,
                  .beta1 = rule.beta1,
                  .beta2 = rule.beta2,
                  .eps = rule.eps,
                  .amsgrad = rule.amsgrad};
  return Update(adam, w * (1 - (rule.lr * rule.weight_decay)), g, state);
}

double Model::Update(const AdaGrad& rule, double w, double g, State& state) const {
  g = Decayed(g, w, rule.weight_decay);
  if (step_ == 1) state.square = rule.initial_accumulator_value;
  state.square += g * g;
  const double lr = rule.lr / (1 + ((step_ - 1) * rule.lr_decay));
  return w - (lr * g / (std::sqrt(state.square) + rule.eps));
}

double Model::Update(const Lion& rule, double w, double g, State& state) {
  const double mix = std::lerp(g, state.velocity, rule.beta1);
  state.velocity = std::lerp(g, state.velocity, rule.beta2);
  return (w * (1 - (rule.lr * rule.weight_decay))) - (mix == 0 ? 0 : std::copysign(rule.lr, mix));
}

double Model::Update(const mxnet::SGD& rule, double w, double g, State& state) {
  const auto descent = [&](double from) {
    return rule.lr * Decayed(Clipped(g, rule.clip_gradient), from, rule.weight_decay);
  };
  if (rule.momentum == 0) return w - descent(w);
  const double kept = rule.momentum * state.velocity;
  const double next = rule.nesterov
                          ? w + (rule.momentum * kept) - ((1 + rule.momentum) * descent(w))
                          : w + kept - descent(w);
  state.velocity = kept - descent(rule.decay_late ? next : w);
  return next;
}

double Model::Update(const mxnet::RMSProp& rule, double w, double g, State& state) {
  g = Clipped(Decayed(g, w, rule.weight_decay), rule.clip_gradient);
  state.square = Blend(state.square, g * g, rule.gamma1);
  if (rule.centered) state.mean = Blend(state.mean, g, rule.gamma1);
  const double move = -rule.lr * g / std::sqrt(state.square - (state.mean * state.mean) + rule.eps);
  state.velocity = rule.centered ? (rule.gamma2 * state.velocity) + move : move;
  return Clipped(w + state.velocity, rule.clip_weights);
}

double Model::Update(const mxnet::Adam& rule, double w, double g, State& state) const {
  g = Clipped(Decayed(g, w, rule.weight_decay), rule.clip_gradient);
  state.mean = Blend(state.mean, g, static_cast<float>(rule.beta1));
  state.square = Blend(state.square, g * g, static_cast<float>(rule.beta2));
  const double correction =
      std::sqrt(1 - std::pow(rule.beta2, step_)) / (1 - std::pow(rule.beta1, step_));
  const double lr = rule.correct_bias ? rule.lr * correction : rule.lr;
  return w - (lr * state.mean / (std::sqrt(state.square) + rule.eps));
}

double Model::Update(const mxnet::AdaGrad& rule, double w, double g, State& state) {
  g = Clipped(g, rule.clip_gradient);
  state.square += g * g;
  return w - (rule.lr * Decayed(g / std::sqrt(state.square + rule.eps), w, rule.weight_decay));
}

}  // namespace gradkv::conformance
