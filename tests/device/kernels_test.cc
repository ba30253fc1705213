// The GPU kernels, through Launcher, against the CPU's pass.
#include <cmath>
#include <cstring>

#include "common/core/tensor.h"
#include "common/device/launcher.h"
#include "common/engine/shard.h"
#include "common/kernels/cpu/fused_pass.h"
#include "common/optim/optimizer.h"
#include "tests/conformance/gpu_factories.h"
#include "tests/conformance/harness.h"
#include "tests/conformance/rules.h"
#include "tests/unit/heap_source.h"

namespace gradkv::conformance {
namespace {

using enum DType;
using Memory = gradkv::Buffer;

constexpr std::size_t kGuardBytes = 64;
constexpr std::byte kGuard{0x5a};

// Within one vector, and around the edges of a tile.
constexpr std::size_t kLengths[] = {1, 3, 4, 67, kTileElements, kTileElements + 1029};

// One GPU with a launcher on its stream.
class Bench {
 public:
  explicit Bench(std::shared_ptr<Gpu> gpu) : gpu_(std::move(gpu)) {
    gpu_->LoadKernels();
    launcher.Target(*stream_);
  }

  Pool& pool() const { return *pool_; }

  void Write(void* to, const Bytes& bytes) const {
    stream_->Copy(to, bytes.data(), bytes.size());
    stream_->Synchronize();
  }

  Bytes Read(const void* from, std::size_t count) {
    launcher.Flush();
    Bytes bytes(count);
    stream_->Copy(bytes.data(), from, count);
    stream_->Synchronize();
    return bytes;
  }

  // A copy of `bytes` between guards, `shift` bytes from an aligned address.
  std::byte* Place(const Bytes& bytes, std::size_t shift) {
    Bytes guarded(bytes.size() + shift + (2 * kGuardBytes), kGuard);
    std::ranges::copy(bytes, guarded.begin() + static_cast<std::ptrdiff_t>(kGuardBytes + shift));
    const Memory& memory = held_.emplace_back(pool_->Allocate(guarded.size(), Purpose::kStaging));
    Write(memory.data(), guarded);
    return memory.data() + kGuardBytes + shift;
  }

  // True if what Place returned now holds `bytes`, with both guards intact.
  bool Holds(const std::byte* placed, Bytes bytes) {
    bytes.insert(bytes.begin(), kGuardBytes, kGuard);
    bytes.insert(bytes.end(), kGuardBytes, kGuard);
    const Bytes found = Read(placed - kGuardBytes, bytes.size());
    return found == bytes;
  }

  void FreeAll() { held_.clear(); }

  Launcher launcher;

 private:
  std::shared_ptr<Gpu> gpu_;
  std::shared_ptr<Pool> pool_ = std::make_shared<Pool>(gpu_->name(), gpu_, std::nullopt);
  std::unique_ptr<Stream> stream_ = gpu_->NewStream();
  std::vector<Memory> held_;
};

class Kernels : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override { NeedCudaGpus(GetParam() == "cuda" ? 1 : 0); }

  static void OnAGpu(const std::function<void(Bench&)>& body) {
    InAChild([&] {
      Bench bench((GetParam() == "cuda" ? OpenCuda() : OpenEmulated())->Open(0));
      body(bench);
    });
  }
};

Bytes Inexact(std::uint64_t seed, std::size_t length, DType dtype) {
  Values values = Pattern(seed, length);
  for (double& x : values) x /= 7;
  return Encode(values, dtype);
}

// Each of the three rounds is cut in two tasks at another place, and moves the caller's tensors.
void ExpectTheCpusBits(Bench& bench, const Optimizer& rule, DType dtype, DType gradient_dtype,
                       std::size_t length) {
  const auto host = std::make_shared<Pool>("host", std::make_shared<HeapSource>(), std::nullopt);
  Shard on_cpu(*host, dtype, length, rule);
  Shard on_gpu(bench.pool(), dtype, length, rule);
  const Bytes initial = Inexact(9, length, dtype);
  const std::size_t width = DTypeSize(dtype);
  const std::size_t gradient_width = DTypeSize(gradient_dtype);
  std::ranges::copy(initial, on_cpu.value());
  bench.Write(on_gpu.value(), initial);
  for (std::size_t round = 0; round < 3; ++round) {
    const Bytes gradient = Inexact(round, length, gradient_dtype);
    const void* const gradients = gradient.data();
    Pass expected = on_cpu.BeginRound("w", {Decision::Action::kApplySum}, rule, 1).value_or(Pass());
    expected.gradient_dtype = gradient_dtype;
    expected.gradients = &gradients;
    expected.num_gradients = 1;
    RunPassOnCpu(expected, 0, length);
    const Bytes result(on_cpu.value(), on_cpu.value() + initial.size());

    Pass pass = on_gpu.BeginRound("w", {Decision::Action::kApplySum}, rule, 1).value_or(Pass());
    pass.gradient_dtype = gradient_dtype;
    const std::byte* const from = bench.Place(gradient, round == 1 ? gradient_width : 0);
    std::byte* const out = bench.Place(initial, round == 2 ? 3 * width : 0);
    const std::size_t cut = round == 0 ? 0 : length / (round + 1);
    bench.launcher.AddUpdate(pass, 0, cut, from, out);
    bench.launcher.AddUpdate(pass, cut, length - cut, from + (cut * gradient_width),
                             out + (cut * width));
    ASSERT_TRUE(bench.Holds(out, result) && bench.Read(on_gpu.value(), result.size()) == result)
        << Describe(rule) << " on " << length << " of " << DTypeName(dtype) << " from "
        << DTypeName(gradient_dtype) << " in round " << round;
  }
  bench.FreeAll();
}

TEST_P(Kernels, EveryRuleGivesTheCpusBitsRaggedAndMisaligned) {
  OnAGpu([](Bench& bench) {
    std::vector<Optimizer> rules = EveryOption();
    for (const Optimizer& rule : EachRule(/*master=*/true)) rules.push_back(rule);
    for (const Optimizer& rule : NarrowRules()) rules.push_back(rule);
    rules.emplace_back(Sum{});
    for (const Optimizer& rule : rules) {
      for (const DType dtype : {kFloat32, kFloat16, kBFloat16}) {
        for (const std::size_t length : kLengths) {
          ASSERT_NO_FATAL_FAILURE(ExpectTheCpusBits(bench, rule, dtype, kFloat32, length));
          if (dtype != kFloat32) ExpectTheCpusBits(bench, rule, dtype, dtype, length);
        }
      }
    }
  });
}

TEST_P(Kernels, CopiesOfAnyAlignmentStayInBoundsAndOutnumberOneTable) {
  OnAGpu([](Bench& bench) {
    std::vector<std::pair<const std::byte*, Bytes>> copies;
    for (std::size_t i = 0; i < MoveLaunch::kCapacity + 50; ++i) {
      Bytes bytes = Inexact(i, i % 50 == 0 ? 5000 : 10, kFloat32);
      bytes.resize(bytes.size() - (i % 7));
      std::byte* const to = bench.Place(Bytes(bytes.size()), i % 16);
      bench.launcher.AddCopy(to, bench.Place(bytes, i / 16 % 16), bytes.size());
      copies.emplace_back(to, bytes);
    }
    for (const auto& [to, bytes] : copies) ASSERT_TRUE(bench.Holds(to, bytes)) << bytes.size();
  });
}

TEST_P(Kernels, SixteenBitFloatsWidenForTheWireAndNoGradientIsZeros) {
  OnAGpu([](Bench& bench) {
    for (const DType dtype : {kFloat32, kFloat16, kBFloat16}) {
      for (const std::size_t length : kLengths) {
        for (const std::size_t shift : {0, 1}) {
          const Bytes gradient = Inexact(length, length, dtype);
          std::byte* const wire = bench.Place(Bytes(4 * length), 0);
          bench.launcher.AddToWire(wire, bench.Place(gradient, shift * DTypeSize(dtype)), length,
                                   dtype);
          EXPECT_TRUE(bench.Holds(wire, Encode(Decode(gradient, dtype), kFloat32)));
          bench.launcher.AddToWire(wire, nullptr, length, dtype);
          EXPECT_TRUE(bench.Holds(wire, Bytes(4 * length)));
        }
      }
    }
  });
}

TEST_P(Kernels, EveryDtypeComesBackFromTheWireUnchanged) {
  OnAGpu([](Bench& bench) {
    for (const DType dtype :
         {kFloat16, kBFloat16, kFloat64, kInt8, kInt16, kUInt16, kInt32, kUInt64}) {
      for (const std::size_t length : kLengths) {
        const std::size_t width = DTypeSize(dtype);
        Bytes bytes = Inexact(length, 2 * length, IsTrainable(dtype) ? dtype : kFloat32);
        bytes.resize(length * width);
        std::byte* const wire = bench.Place(Bytes(length * WireSize(WireOf(dtype))), 0);
        std::byte* const back = bench.Place(Bytes(bytes.size()), width);
        bench.launcher.AddToWire(wire, bench.Place(bytes, 0), length, dtype);
        bench.launcher.Flush();
        bench.launcher.AddFromWire(back, wire, length, dtype);
        EXPECT_TRUE(bench.Holds(back, bytes)) << length << " of " << DTypeName(dtype);
      }
    }
  });
}

template <typename Total>
Total ReadTotal(Bench& bench, const std::byte* placed) {
  Total total;
  std::memcpy(&total, bench.Read(placed, sizeof(total)).data(), sizeof(total));
  return total;
}

TEST_P(Kernels, NormsEqualThePlainLoops) {
  OnAGpu([](Bench& bench) {
    for (const DType dtype : {kFloat32, DType::kFloat16, DType::kBFloat16}) {
      for (const std::size_t length : kLengths) {
        for (const std::size_t shift : {0, 4}) {
          const Bytes values = Inexact(length, length, dtype);
          Norms expected;
          for (const double x : Decode(values, dtype)) {
            expected.Add({std::abs(x), x * x, std::abs(x)});
          }
          std::byte* const total = bench.Place(Bytes(sizeof(Norms)), 0);
          bench.launcher.AddNorms(reinterpret_cast<Norms*>(total), bench.Place(values, shift),
                                  length, dtype);
          const auto found = ReadTotal<Norms>(bench, total);
          EXPECT_TRUE(Near({found.magnitudes, found.squares, found.largest},
                           {expected.magnitudes, expected.squares, expected.largest}));
        }
      }
    }
  });
}

TEST_P(Kernels, ADigestFollowsEveryByteAndItsPlace) {
  OnAGpu([](Bench& bench) {
    const auto digest = [&](const Bytes& bytes, std::size_t shift = 0) {
      std::byte* const total = bench.Place(Bytes(sizeof(std::uint64_t)), 0);
      bench.launcher.AddDigest(reinterpret_cast<std::uint64_t*>(total), bench.Place(bytes, shift),
                               bytes.size());
      return ReadTotal<std::uint64_t>(bench, total);
    };
    for (const std::size_t length : kLengths) {
      const Bytes bytes = Inexact(length, length, kFloat32);
      const std::uint64_t original = digest(bytes);
      for (const std::size_t shift : {0, 4, 8}) EXPECT_EQ(digest(bytes, shift), original);
      for (const std::size_t place : {std::size_t{0}, bytes.size() / 2, bytes.size() - 1}) {
        Bytes edited = bytes;
        edited[place] ^= std::byte{1};
        EXPECT_NE(digest(edited), original) << length << " at " << place;
      }
      Bytes turned = bytes;
      std::ranges::rotate(turned, turned.begin() + 4);
      EXPECT_EQ(digest(turned) == original, turned == bytes) << length;
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Gpus, Kernels, testing::Values("emu", "cuda"),
                         [](const auto& platform) { return platform.param; });

}  // namespace
}  // namespace gradkv::conformance
