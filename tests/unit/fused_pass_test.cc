// The fused pass on each instruction set that this processor has, against the plain model.
#include "common/kernels/cpu/fused_pass.h"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <memory>
#include <numeric>
#include <random>
#include <span>

#include "common/engine/shard.h"
#include "common/optim/optimizer.h"
#include "heap_source.h"
#include "tests/conformance/expect.h"
#include "tests/conformance/rules.h"

namespace gradkv::conformance {
namespace {

using enum DType;

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
constexpr std::array kTrainable = {kFloat32, kFloat16, kBFloat16};

// Around one and two steps of the pass, which takes 4 to 256 elements at a time.
constexpr auto kLengths =
    std::to_array<std::size_t>({0,  1,  2,  3,  4,  5,   7,   8,   9,   15,  16,  17, 31,
                                32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257, 513});
constexpr std::size_t kRagged = 67;  // The last three are in the tail of any vector width.

std::shared_ptr<Pool> NewPool() {
  return std::make_shared<Pool>("host", std::make_shared<HeapSource>(), std::nullopt);
}

Bytes BytesAt(const std::byte* data, std::size_t count) { return {data, data + count}; }

template <typename T>
Bytes BytesOf(const std::vector<T>& elements) {
  const auto bytes = std::as_bytes(std::span(elements));
  return {bytes.begin(), bytes.end()};
}

// Runs `pass` on these gradients, and returns its result after checking that an out got the same.
Bytes RunOn(Pass pass, const std::vector<Bytes>& gradients, DType gradient_dtype) {
  const std::size_t bytes = pass.size * DTypeSize(pass.dtype);
  const Buffer out = NewPool()->Allocate(bytes, Purpose::kStaging);
  void* const out_pointer = out.data();
  std::vector<const void*> pointers(gradients.size());
  std::ranges::transform(gradients, pointers.begin(), [](const Bytes& g) { return g.data(); });
  pass.gradients = pointers.data();
  pass.num_gradients = pointers.size();
  pass.gradient_dtype = gradient_dtype;
  pass.outs = &out_pointer;
  pass.num_outs = 1;
  RunPassOnCpu(pass, 0, pass.size);
  Bytes result = BytesAt(out.data(), bytes);
  EXPECT_TRUE(result == BytesAt(static_cast<std::byte*>(pass.value), bytes));
  return result;
}

Pass BeginSum(Shard& shard, const Optimizer& rule) {
  return shard.BeginRound("w", {Decision::Action::kApplySum}, rule, 1).value_or(Pass());
}

Bytes SumOf(const std::vector<Bytes>& gradients, DType from, DType to) {
  const auto pool = NewPool();
  Shard shard(*pool, to, gradients.front().size() / DTypeSize(from), Sum{});
  return RunOn(BeginSum(shard, Sum{}), gradients, from);
}

// One shard under one rule.
class TrainedShard {
 public:
  TrainedShard(const Optimizer& rule, DType dtype, const Values& initial)
      : rule_(rule), dtype_(dtype), shard_(*pool_, dtype, initial.size(), rule) {
    Write(initial);
  }

  void Write(const Values& weights) { std::ranges::copy(Encode(weights, dtype_), shard_.value()); }
  Pass NextPass() { return BeginSum(shard_, rule_); }
  Bytes Step(const std::vector<Bytes>& gradients) { return RunOn(NextPass(), gradients, dtype_); }

 private:
  std::shared_ptr<Pool> pool_ = NewPool();
  Optimizer rule_;
  DType dtype_;
  Shard shard_;
};

// Three gradients whose sums and products all need rounding.
std::vector<Bytes> InexactGradients(int round, std::size_t length, DType dtype) {
  std::vector<Bytes> gradients;
  for (const int divisor : {3, 7, 11}) {
    Values values = Pattern((static_cast<std::uint64_t>(round) * 100) + divisor, length);
    for (double& x : values) x /= divisor;
    gradients.push_back(Encode(values, dtype));
  }
  return gradients;
}

// Each round sums two patterns, but the first has `first_addend` in place of one.
void ExpectFollowsTheModel(const Optimizer& rule, DType dtype, std::size_t length,
                           const Values& first_addend) {
  Model model(Pattern(99, length));
  TrainedShard trained(rule, dtype, model.weights);
  for (std::uint64_t round = 0; round < 4; ++round) {
    const Values a = round == 0 ? first_addend : Pattern(round, length);
    const Values b = Pattern(round + 50, length);
    Values sum(length);
    std::ranges::transform(a, b, sum.begin(), std::plus());
    model.Step(rule, sum);
    const Values actual = Decode(trained.Step({Encode(a, dtype), Encode(b, dtype)}), dtype);
    ASSERT_TRUE(Near(actual, model.weights, dtype))
        << Describe(rule) << " on " << DTypeName(dtype) << " in round " << round;
    // With no master copy, the next round starts from the rounded weights.
    if (dtype != kFloat32 && !HasMaster(rule)) model.weights = actual;
  }
}

std::vector<Optimizer> RulesWithAndWithoutMaster() {
  std::vector<Optimizer> rules = EveryOption();
  std::ranges::copy(EachRule(/*master=*/true), std::back_inserter(rules));
  return rules;
}

class FusedPass : public testing::TestWithParam<std::int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

TEST_P(FusedPass, RunsOnTheTargetInTheTestsName) {
  EXPECT_EQ(CpuTargetName(), hwy::TargetName(GetParam()));
}

TEST_P(FusedPass, EveryRuleAndOptionMatchesThePlainLoopAtEveryLength) {
  for (const Optimizer& rule : RulesWithAndWithoutMaster()) {
    for (const DType dtype : kTrainable) {
      for (const std::size_t length : kLengths) {
        ASSERT_NO_FATAL_FAILURE(ExpectFollowsTheModel(rule, dtype, length, Pattern(0, length)));
      }
    }
  }
}

TEST_P(FusedPass, NanAndInfInBodyAndTailSpoilOnlyTheirOwnElements) {
  Values odd = Pattern(0, kRagged);
  odd[1] = odd[64] = kNaN;
  odd[2] = odd[65] = kInf;
  odd[3] = odd[66] = -kInf;
  for (const DType dtype : kTrainable) {
    ExpectFollowsTheModel(Sum{}, dtype, kRagged, odd);
    for (const bool master : {false, true}) {
      for (const double clip : {kNoClip, 1.0}) {
        for (const Optimizer& rule : EachRule(master, clip)) {
          ExpectFollowsTheModel(rule, dtype, kRagged, odd);
        }
      }
    }
  }
}

TEST_P(FusedPass, FloatsAreSummedInOrderAndRoundedOnce) {
  for (const DType dtype : {kFloat32, kFloat16, kBFloat16, kFloat64}) {
    for (const std::size_t length : kLengths) {
      const std::vector<Bytes> gradients = InexactGradients(0, length, dtype);
      Values sum(length);
      for (const Bytes& gradient : gradients) {
        std::ranges::transform(sum, Decode(gradient, dtype), sum.begin(), std::plus());
        sum = Rounded(sum, dtype == kFloat64 ? kFloat64 : kFloat32);
      }
      EXPECT_TRUE(Same(Decode(SumOf(gradients, dtype, dtype), dtype), Rounded(sum, dtype)))
          << DTypeName(dtype);
    }
  }
}

TEST_P(FusedPass, IntegersWrapInTheirOwnWidth) {
  std::mt19937 random(1);
  for (const DType dtype : {kInt8, kInt16, kInt32, kInt64, kUInt8, kUInt16, kUInt32, kUInt64}) {
    const std::size_t width = DTypeSize(dtype);
    for (const std::size_t length : kLengths) {
      std::vector<Bytes> gradients(3, Bytes(length * width));
      Bytes expected(length * width);
      // Long addition, a byte at a time, with no carry from one element to the next.
      std::uint32_t carry = 0;
      for (std::size_t i = 0; i < expected.size(); ++i) {
        carry = i % width == 0 ? 0 : carry >> 8U;
        for (Bytes& gradient : gradients) {
          gradient[i] = static_cast<std::byte>(random());
          carry += std::to_integer<std::uint32_t>(gradient[i]);
        }
        expected[i] = static_cast<std::byte>(carry);
      }
      EXPECT_TRUE(SumOf(gradients, dtype, dtype) == expected) << DTypeName(dtype) << " " << length;
    }
  }
}

TEST_P(FusedPass, EverySixteenBitValueIsReadExactly) {
  std::vector<std::uint16_t> all(65536);
  std::iota(all.begin(), all.end(), 0);
  for (const DType dtype : {kFloat16, kBFloat16}) {
    const Values read = Decode(SumOf({BytesOf(all)}, dtype, kFloat32), kFloat32);
    EXPECT_TRUE(Same(read, Decode(BytesOf(all), dtype))) << DTypeName(dtype);
  }
}

TEST_P(FusedPass, SixteenBitResultsAreRoundedToNearestEven) {
  // Every upper half, with the lower halves at and beside each tie of either format. NaNs whose
  // payload lies in the lower half alone are among them.
  std::vector<std::uint32_t> floats;
  for (std::uint32_t upper = 0; upper < 65536; ++upper) {
    for (const std::uint32_t lower : {0x0000U, 0x0001U, 0x0fffU, 0x1000U, 0x1001U, 0x3000U, 0x7fffU,
                                      0x8000U, 0x8001U, 0xf000U, 0xffffU}) {
      floats.push_back((upper << 16U) | lower);
    }
  }
  const Values exact = Decode(BytesOf(floats), kFloat32);
  for (const DType dtype : {kFloat16, kBFloat16}) {
    const Values rounded = Decode(SumOf({BytesOf(floats)}, kFloat32, dtype), dtype);
    EXPECT_TRUE(Same(rounded, Rounded(exact, dtype))) << DTypeName(dtype);
  }
}

TEST_P(FusedPass, GivesTheSameBitsAsThePortableTarget) {
  const auto train = [](std::int64_t target, const Optimizer& rule, DType dtype) {
    hwy::SetSupportedTargetsForTest(target);
    TrainedShard trained(rule, dtype, Pattern(1, 1001));
    Bytes result;
    for (int round = 0; round < 4; ++round) {
      result = trained.Step(InexactGradients(round, 1001, dtype));
    }
    return result;
  };
  hwy::SetSupportedTargetsForTest(0);
  const std::int64_t portable = hwy::SupportedAndGeneratedTargets().back();
  if (GetParam() == portable) GTEST_SKIP() << "this is the portable target";
  std::vector<Optimizer> rules = RulesWithAndWithoutMaster();
  for (const Optimizer& rule : NarrowRules()) rules.push_back(rule);
  for (const Optimizer& rule : rules) {
    for (const DType dtype : kTrainable) {
      EXPECT_TRUE(train(GetParam(), rule, dtype) == train(portable, rule, dtype))
          << Describe(rule) << " on " << DTypeName(dtype);
    }
  }
}

TEST_P(FusedPass, ReduceThenApplyGivesTheBitsOfOnePass) {
  for (const Optimizer& rule : RulesWithAndWithoutMaster()) {
    for (const DType dtype : kTrainable) {
      TrainedShard fused(rule, dtype, Pattern(1, kRagged));
      TrainedShard apart(rule, dtype, Pattern(1, kRagged));
      for (int round = 0; round < 3; ++round) {
        const std::vector<Bytes> gradients = InexactGradients(round, kRagged, dtype);
        const Bytes sum = SumOf(gradients, dtype, kFloat32);
        EXPECT_TRUE(RunOn(apart.NextPass(), {sum}, kFloat32) == fused.Step(gradients))
            << Describe(rule) << " on " << DTypeName(dtype);
      }
    }
  }
}

TEST_P(FusedPass, RangesCutAnywhereAndStreamedOutsInPlaceGiveTheSameBits) {
  constexpr std::size_t kLength = 700;  // Only whole blocks are streamed.
  for (const DType dtype : kTrainable) {
    const Adam rule{.lr = 0.1, .amsgrad = dtype != kFloat32, .master_weights = true};
    const std::size_t bytes = kLength * DTypeSize(dtype);
    const Buffer aligned = NewPool()->Allocate(bytes, Purpose::kStaging);
    const Buffer shifted = NewPool()->Allocate(bytes + 4, Purpose::kStaging);
    TrainedShard whole(rule, dtype, Pattern(1, kLength));
    TrainedShard pieces(rule, dtype, Pattern(1, kLength));
    for (std::size_t cut = 0; cut <= 65; ++cut) {
      const std::vector<Bytes> inputs = InexactGradients(static_cast<int>(cut), kLength, dtype);
      const std::array<void*, 2> outs = {aligned.data(), shifted.data() + 4};
      std::memcpy(outs[0], inputs[0].data(), bytes);
      std::memcpy(outs[1], inputs[1].data(), bytes);
      const std::array<const void*, 3> gradients = {outs[0], outs[1], inputs[2].data()};
      Pass pass = pieces.NextPass();
      pass.gradients = gradients.data();
      pass.num_gradients = gradients.size();
      pass.outs = outs.data();
      pass.num_outs = outs.size();
      pass.stream_outs = true;
      RunPassOnCpu(pass, cut, kLength);
      RunPassOnCpu(pass, 0, cut);
      const Bytes expected = whole.Step(inputs);
      for (void* out : outs) {
        ASSERT_TRUE(BytesAt(static_cast<std::byte*>(out), bytes) == expected)
            << DTypeName(dtype) << " cut at " << cut;
      }
    }
  }
}

TEST_P(FusedPass, AnEditedWeightOverridesItsMasterCopy) {
  for (const DType dtype : {kFloat16, kBFloat16}) {
    const double step = Spacing(1.5, dtype);
    TrainedShard trained(SGD{.lr = step * 3 / 8, .master_weights = true}, dtype,
                         Values(kRagged, 1.5));
    const Bytes ones = Encode(Values(kRagged, 1), dtype);
    Values weights = Decode(trained.Step({ones}), dtype);
    weights.front() = weights.back() = 1.25;
    trained.Write(weights);
    // Two updates of 3/8 of a step move a weight, and one does not.
    Values expected(kRagged, 1.5 - step);
    expected.front() = expected.back() = 1.25;
    EXPECT_TRUE(Same(Decode(trained.Step({ones}), dtype), expected)) << DTypeName(dtype);
  }
}

INSTANTIATE_TEST_SUITE_P(Targets, FusedPass, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& target) { return hwy::TargetName(target.param); });

}  // namespace
}  // namespace gradkv::conformance
