// The update rules. Arguments, defaults and results are those of torch.optim.
//
// Each takes four more:
//   rescale_grad    multiplies the summed gradient; 1/N turns the sum into a mean.
//   clip_gradient   then clamps each element to [-clip_gradient, clip_gradient].
//   master_weights  keeps an fp32 copy of a 16-bit key, so that small updates are not rounded
//                   away. It costs 4 bytes an element, and nothing on a float32 key.
//   state_dtype     how the state is kept between steps. Sums and arithmetic are always fp32.
#pragma once

#include <cstdint>
#include <limits>
#include <variant>

namespace gradkv {

inline constexpr double kNoClip = std::numeric_limits<double>::infinity();

// The narrow ones take 2 and 1.03 bytes a number. They round up or down at random, by the step and
// the element's place, so that small changes add up and a run still repeats bit for bit.
enum class StateDType : std::uint8_t { kFloat32, kBFloat16, k8Bit };

// No optimizer: a round replaces the value by the sum of what was pushed.
struct Sum {
  bool operator==(const Sum&) const = default;
};

struct SGD {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  bool maximize = false;
  double rescale_grad = 1;
  double clip_gradient = kNoClip;
  bool master_weights = false;
  StateDType state_dtype = StateDType::kFloat32;

  bool operator==(const SGD&) const = default;
};

struct RMSProp {
  double lr = 1e-2;
  double alpha = 0.99;
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum = 0;
  bool centered = false;
  bool maximize = false;
  double rescale_grad = 1;
  double clip_gradient = kNoClip;
  bool master_weights = false;
  StateDType state_dtype = StateDType::kFloat32;

  bool operator==(const RMSProp&) const = default;
};

struct Adam {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  bool amsgrad = false;
  bool maximize = false;
  double rescale_grad = 1;
  double clip_gradient = kNoClip;
  bool master_weights = false;
  StateDType state_dtype = StateDType::kFloat32;

  bool operator==(const Adam&) const = default;
};

struct AdamW {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
  bool amsgrad = false;
  bool maximize = false;
  double rescale_grad = 1;
  double clip_gradient = kNoClip;
  bool master_weights = false;
  StateDType state_dtype = StateDType::kFloat32;

  bool operator==(const AdamW&) const = default;
};

struct AdaGrad {
  double lr = 1e-2;
  double lr_decay = 0;
  double weight_decay = 0;
  double initial_accumulator_value = 0;
  double eps = 1e-10;
  bool maximize = false;
  double rescale_grad = 1;
  double clip_gradient = kNoClip;
  bool master_weights = false;
  StateDType state_dtype = StateDType::kFloat32;
  bool row_wise = false;  // Experimental, for dealt keys: one sum for each row, of its mean square.

  bool operator==(const AdaGrad&) const = default;
};

// torch.optim has none. The defaults are those of its authors.
struct Lion {
  double lr = 1e-4;
  double beta1 = 0.9;
  double beta2 = 0.99;
  double weight_decay = 0;
  bool maximize = false;
  double rescale_grad = 1;
  double clip_gradient = kNoClip;
  bool master_weights = false;
  StateDType state_dtype = StateDType::kFloat32;

  bool operator==(const Lion&) const = default;
};

using RMSprop = RMSProp;
using Adagrad = AdaGrad;

// Experimental: the formulas and defaults of MXNet 1.9, which docs/from-mxnet.md sets beside
// torch's. Its RMSProp and Adam add the weight decay before they clip.
namespace mxnet {

struct SGD {
  double lr = 1e-2;
  double momentum = 0;
  double weight_decay = 0;
  bool nesterov = false;  // MXNet's NAG.
  // The momentum takes its decay from the new weight, as NAG's does where MXNet runs it in place.
  bool decay_late = false;
  double rescale_grad = 1;
  double clip_gradient = kNoClip;
  bool master_weights = false;

  bool operator==(const SGD&) const = default;
};

struct RMSProp {
  double lr = 1e-3;
  double gamma1 = 0.9;
  double gamma2 = 0.9;  // The momentum, which counts only when centered.
  double eps = 1e-8;
  double weight_decay = 0;
  bool centered = false;
  double clip_weights = kNoClip;
  double rescale_grad = 1;
  double clip_gradient = kNoClip;
  bool master_weights = false;

  bool operator==(const RMSProp&) const = default;
};

struct Adam {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  bool correct_bias = true;  // False for a caller who counts steps itself, and corrects lr.
  double rescale_grad = 1;
  double clip_gradient = kNoClip;
  bool master_weights = false;

  bool operator==(const Adam&) const = default;
};

struct AdaGrad {
  double lr = 1e-2;
  double eps = 1e-7;
  double weight_decay = 0;
  double rescale_grad = 1;
  double clip_gradient = kNoClip;
  bool master_weights = false;

  bool operator==(const AdaGrad&) const = default;
};

}  // namespace mxnet

// Later releases may add alternatives.
using Optimizer = std::variant<Sum, SGD, RMSProp, Adam, AdamW, AdaGrad, mxnet::SGD, mxnet::RMSProp,
                               mxnet::Adam, mxnet::AdaGrad, Lion>;

}  // namespace gradkv
