#include "common/engine/initializer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>
#include <span>

#include "common/core/error.h"
#include "common/core/tensor.h"
#include "common/engine/dealing.h"
#include "common/kernels/cpu/convert.h"

namespace gradkv {
namespace {

constexpr std::size_t kBlock = 1024;
constexpr double kMostDeviations = 6.8;  // What Box and Muller make of the smallest Fraction.

// SplitMix64, whose n-th number can be had without those before it.
std::uint64_t RandomBits(std::uint64_t stream, std::uint64_t n) {
  std::uint64_t x = stream + ((n + 1) * 0x9e3779b97f4a7c15);
  x = (x ^ (x >> 30U)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27U)) * 0x94d049bb133111eb;
  return x ^ (x >> 31U);
}

// From the low 32 bits, in (0, 1].
float Fraction(std::uint64_t bits) {
  return (static_cast<float>(static_cast<std::uint32_t>(bits)) + 0.5F) * 0x1p-32F;
}

// Each draw gives two neighbouring elements, so a block starts on an even one.
struct BlockMaker {
  std::size_t first;
  std::span<float> block;

  void operator()(const Constant& c) const {
    std::ranges::fill(block, static_cast<float>(c.value));
  }

  void operator()(const Uniform& u) const {
    const auto scale = static_cast<float>(u.scale);
    ForEachPair(u.seed, [scale](float a, float b) {
      return std::array{scale * (2 * a - 1), scale * (2 * b - 1)};
    });
  }

  // Box and Muller's transform.
  void operator()(const Normal& n) const {
    const auto deviation = static_cast<float>(n.std);
    const auto mean = static_cast<float>(n.mean);
    ForEachPair(n.seed, [=](float a, float b) {
      const float radius = deviation * std::sqrt(-2 * std::log(a));
      const float angle = 2 * std::numbers::pi_v<float> * b;
      return std::array{mean + (radius * std::cos(angle)), mean + (radius * std::sin(angle))};
    });
  }

  template <typename Make>
  void ForEachPair(std::uint64_t seed, const Make& make) const {
    const std::uint64_t stream = RandomBits(0, seed);
    for (std::size_t i = 0; i < block.size(); i += 2) {
      const std::uint64_t bits = RandomBits(stream, (first + i) / 2);
      std::ranges::copy(make(Fraction(bits), Fraction(bits >> 32U)), &block[i]);
    }
  }
};

void Store(std::span<const float> values, DType dtype, void* to) {
  if (dtype == DType::kFloat64) {
    std::ranges::copy(values, static_cast<double*>(to));
    return;
  }
  Convert(values.data(), DType::kFloat32, to, dtype, values.size());
}

bool HoldsInteger(DType dtype, double value) {
  const bool is_signed = dtype <= DType::kInt64;
  const double end = std::ldexp(1, static_cast<int>(8 * DTypeSize(dtype)) - (is_signed ? 1 : 0));
  return value == std::trunc(value) && value >= (is_signed ? -end : 0) && value < end;
}

void FillWithInteger(double value, std::size_t width, std::size_t size, void* to) {
  const std::uint64_t bits = value < 0 ? static_cast<std::uint64_t>(std::llround(value))
                                       : static_cast<std::uint64_t>(value);
  for (std::size_t i = 0; i < size; ++i) std::memcpy(Advance(to, i * width), &bits, width);
}

bool IsReal(DType dtype) { return IsTrainable(dtype) || dtype == DType::kFloat64; }

// From here on, a float rounds to infinity in that dtype.
double Overflow(DType dtype) {
  if (dtype == DType::kFloat16) return 65520;
  return dtype == DType::kBFloat16 ? 0x1.ffp127 : 0x1.ffffffp127;
}

}  // namespace

std::string Describe(const Initializer& initializer) {
  if (const auto* const n = std::get_if<Normal>(&initializer)) {
    return fmt::format("Normal(std={}, mean={}, seed={})", n->std, n->mean, n->seed);
  }
  if (const auto* const u = std::get_if<Uniform>(&initializer)) {
    return fmt::format("Uniform(scale={}, seed={})", u->scale, u->seed);
  }
  return fmt::format("Constant({})", std::get<Constant>(initializer).value);
}

void Validate(const Initializer& initializer, DType dtype) {
  const auto require = [&](bool holds, std::string_view rule) {
    if (!holds)
      throw MakeError(ErrorCode::kInvalidArgument, "{}: {}.", Describe(initializer), rule);
  };
  const auto finite = [](double v) { return std::abs(v) <= std::numeric_limits<float>::max(); };
  double largest = 0;
  if (const auto* const n = std::get_if<Normal>(&initializer)) {
    require(finite(n->std) && n->std >= 0, "std must be finite and at least 0");
    require(finite(n->mean), "mean must be finite");
    largest = std::abs(n->mean) + (kMostDeviations * n->std);
  } else if (const auto* const u = std::get_if<Uniform>(&initializer)) {
    require(finite(u->scale) && u->scale >= 0, "scale must be finite and at least 0");
    largest = u->scale;
  }
  const auto* const constant = std::get_if<Constant>(&initializer);
  require(IsReal(dtype) || (constant != nullptr && HoldsInteger(dtype, constant->value)),
          fmt::format("a key of {} takes only a Constant that it can hold", DTypeName(dtype)));
  if (constant != nullptr) {
    if (dtype == DType::kFloat64 || !std::isfinite(constant->value)) return;
    largest = std::abs(constant->value);
    // The value is a double, so a larger one may be another integer than the caller wrote.
    require(IsReal(dtype) || largest < 0x1p53,
            "an integer Constant must be below 2^53 in size. Pass init a value instead");
  }
  require(largest < Overflow(dtype) && static_cast<float>(largest) < Overflow(dtype),
          fmt::format("its values would overflow {}. Use smaller ones, or a wider dtype",
                      DTypeName(dtype)));
}

void Generate(const Initializer& initializer, DType dtype, std::size_t first, std::size_t size,
              void* to, DealtShape dealt) {
  const std::size_t width = DTypeSize(dtype);
  if (const auto* const constant = std::get_if<Constant>(&initializer)) {
    if (!IsReal(dtype)) return FillWithInteger(constant->value, width, size, to);
    if (dtype == DType::kFloat64) {
      std::fill_n(static_cast<double*>(to), size, constant->value);
      return;
    }
  }
  const Dealing back = Dealing(dealt.rows).Inverse();
  const std::size_t together = Dealing::kBlockRows * dealt.width;
  std::array<float, kBlock> block = {};
  for (std::size_t done = 0; done < size;) {
    std::size_t index = first + done;
    std::size_t most = size - done;
    if (together != 0) {
      const std::size_t offset = index % together;
      index = (back.PlaceOfBlock(static_cast<std::int64_t>(index / together)) * together) + offset;
      most = std::min(most, together - offset);
    }
    const std::size_t skipped = index % 2;
    const std::size_t count = std::min(most, kBlock - skipped);
    std::visit(BlockMaker{index - skipped, std::span(block).first(RoundUp(skipped + count, 2))},
               initializer);
    Store(std::span(block).subspan(skipped, count), dtype, Advance(to, done * width));
    done += count;
  }
}

}  // namespace gradkv
