// What a round gives when there is no optimizer, for each dtype, size and kind of memory.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>

#include "harness.h"

namespace gradkv::conformance {
namespace {

using enum DType;

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

// Sums a key whose every element is `of_source(source)`.
Values SumOf(Worker& w, const Key& key, DType dtype, const std::function<double(int)>& of_source) {
  w.Init(key, kSmall, dtype);
  const Buffer buffer = w.New({kSmall}, dtype);
  for (int device = 0; device < w.factory().devices; ++device) {
    buffer.Write(device, Encode(Values(kSmall, of_source(w.source(device))), dtype));
  }
  w.kv.PushPull(key, buffer, buffer);
  return buffer.Read();
}

TEST_P(Conformance, InitCopiesTheValueOfRankZero) {
  OnEachWorker([](Worker& w) {
    for (const std::int64_t length : {kSmall, kLarge}) {
      const auto size = static_cast<std::size_t>(length);
      const Buffer value = w.Holding(Pattern(static_cast<std::uint64_t>(w.rank()), size));
      w.kv.Init(length, value);
      value.Write(Values(size, 99));
      EXPECT_TRUE(Same(w.Pull(length, length), Pattern(0, size)));
    }
  });
}

TEST_P(Conformance, ARoundReplacesTheValueByTheSumOfAllSources) {
  OnEachWorker([](Worker& w) {
    w.Init("w", kLarge);
    for (int round = 0; round < 3; ++round) {
      w.kv.Push("w", w.Gradient(round, kLarge));
      EXPECT_TRUE(Same(w.Pull("w", kLarge), w.Total(round, kLarge)));
    }
  });
}

TEST_P(Conformance, FloatsSumAtEveryEdgeLength) {
  OnEachWorker([](Worker& w) {
    for (const DType dtype : {kFloat32, kFloat16, kBFloat16, kFloat64}) {
      for (const std::int64_t length : EdgeLengths(dtype)) {
        const std::string key = std::string(DTypeName(dtype)) + "/" + std::to_string(length);
        const Values initial = w.Init(key, length, dtype);
        EXPECT_TRUE(Same(w.Pull(key, length, dtype), initial)) << key;
        EXPECT_TRUE(Same(w.Round(key, 1, length, dtype), Rounded(w.Total(1, length), dtype)))
            << key;
      }
    }
  });
}

TEST_P(Conformance, AKeyOfManyMegabytesSums) {
  OnEachWorker([](Worker& w) {
    constexpr std::int64_t kLength = (3 << 20) + 5;
    w.Init("w", kLength);
    EXPECT_TRUE(Same(w.Round("w", 1, kLength), w.Total(1, kLength)));
  });
}

template <typename T>
void ExpectWrappingSums(Worker& w) {
  const auto bytes_of = [](const std::vector<std::uint64_t>& numbers) {
    Bytes bytes(numbers.size() * sizeof(T));
    for (std::size_t i = 0; i < numbers.size(); ++i) {
      const auto element = static_cast<T>(numbers[i]);
      std::memcpy(&bytes[i * sizeof(T)], &element, sizeof(T));
    }
    return bytes;
  };
  for (const std::size_t length : {std::size_t{67}, (65536 / sizeof(T)) + 67}) {
    const Buffer buffer = w.New({static_cast<std::int64_t>(length)}, DTypeOf<T>());
    const std::string key = std::string(DTypeName(DTypeOf<T>())) + "/" + std::to_string(length);
    w.kv.Init(key, buffer);
    std::vector<std::uint64_t> total(length);
    for (int source = 0; source < w.sources(); ++source) {
      std::mt19937_64 random(static_cast<std::uint64_t>(source));
      std::vector<std::uint64_t> numbers(length);
      for (std::size_t i = 0; i < length; ++i) {
        numbers[i] = random();
        total[i] += numbers[i];
      }
      const int device = source - w.source(0);
      if (device >= 0 && device < w.factory().devices) buffer.Write(device, bytes_of(numbers));
    }
    w.kv.PushPull(key, buffer, buffer);
    EXPECT_TRUE(buffer.ReadBytes() == bytes_of(total)) << key;
  }
}

TEST_P(Conformance, IntegersSumInTheirOwnTypeAndWrap) {
  OnEachWorker([](Worker& w) {
    ExpectWrappingSums<std::int8_t>(w);
    ExpectWrappingSums<std::int16_t>(w);
    ExpectWrappingSums<std::int32_t>(w);
    ExpectWrappingSums<std::int64_t>(w);
    ExpectWrappingSums<std::uint8_t>(w);
    ExpectWrappingSums<std::uint16_t>(w);
    ExpectWrappingSums<std::uint32_t>(w);
    ExpectWrappingSums<std::uint64_t>(w);
  });
}

TEST_P(Conformance, Float64KeepsItsPrecision) {
  OnEachWorker([](Worker& w) {
    const double fine = 1 + std::ldexp(1.0, -40);
    EXPECT_TRUE(Same(SumOf(w, "w", kFloat64, [&](int) { return fine; }),
                     Values(kSmall, fine * w.sources())));
  });
}

TEST_P(Conformance, SixteenBitSumsAreRoundedOnceToNearestEven) {
  OnEachWorker([](Worker& w) {
    int key = 0;
    for (const DType dtype : {kFloat16, kBFloat16}) {
      const double step = Spacing(1, dtype);
      // Ties from an even and an odd start, and addends that only count when they come together.
      for (const double start : {1.0, 1 + step}) {
        for (const double addend : {step / 2, step * 3 / 8, step * 3 / 4}) {
          const Values exact(kSmall, start + (addend * (w.sources() - 1)));
          const Values sum =
              SumOf(w, key++, dtype, [&](int source) { return source == 0 ? start : addend; });
          EXPECT_TRUE(Same(sum, Rounded(exact, dtype))) << DTypeName(dtype);
        }
      }
    }
  });
}

TEST_P(Conformance, Float16OverflowsOnlyIfTheWholeSumDoes) {
  OnEachWorker([](Worker& w) {
    const Values terms = {60000, 60000, -60000};
    const Values sum = SumOf(w, "w", kFloat16, [&](int source) {
      return source < 3 ? terms[static_cast<std::size_t>(source)] : 0;
    });
    EXPECT_TRUE(Same(sum, Values(kSmall, w.sources() == 2 ? kInf : 60000)));
  });
}

TEST_P(Conformance, SubnormalsAreNotFlushedToZero) {
  OnEachWorker([](Worker& w) {
    for (const DType dtype : {kFloat32, kFloat16, kBFloat16}) {
      const double tiny = Spacing(0, dtype);
      const Values sum = SumOf(w, std::string(DTypeName(dtype)), dtype, [&](int) { return tiny; });
      EXPECT_TRUE(Same(sum, Values(kSmall, tiny * w.sources()))) << DTypeName(dtype);
    }
  });
}

TEST_P(Conformance, NanAndInfFromOneSourceReachEveryRank) {
  OnEachWorker([](Worker& w) {
    int key = 0;
    for (const DType dtype : {kFloat32, kFloat16, kBFloat16, kFloat64}) {
      for (const double odd : {kNaN, kInf, -kInf}) {
        const Values sum =
            SumOf(w, key++, dtype, [&](int source) { return source == w.sources() - 1 ? odd : 1; });
        EXPECT_TRUE(Same(sum, Values(kSmall, odd))) << DTypeName(dtype);
      }
    }
  });
}

TEST_P(Conformance, InexactSumsGiveEveryRankTheSameBits) {
  OnEachWorker([](Worker& w) {
    const auto gradient = [](int source) {
      Values values = Pattern(static_cast<std::uint64_t>(source), kLarge);
      for (double& x : values) x /= 3 + (4 * source);
      return Rounded(values, kFloat32);
    };
    Values in_order(kLarge);
    for (int source = 0; source < w.sources(); ++source) {
      const Values values = gradient(source);
      for (std::size_t i = 0; i < values.size(); ++i) in_order[i] += values[i];
      in_order = Rounded(in_order, kFloat32);
    }
    w.Init("w", kLarge);
    const Buffer out = w.New({kLarge});
    for (const bool copied : {false, true}) {
      const Buffer value = w.New({kLarge});
      for (int device = 0; device < w.factory().devices; ++device) {
        value.Write(device, Encode(gradient(w.source(device)), kFloat32));
      }
      if (copied) {
        w.kv.Push("w", value);
        w.kv.Pull("w", out);
      } else {
        w.kv.PushPull("w", value, out);
      }
      w.ExpectRanksAgree(out);
      EXPECT_TRUE(w.factory().rank_order ? Same(out.Read(), in_order) : Near(out.Read(), in_order));
    }
  });
}

TEST_P(Conformance, KeysKeepTheirShapes) {
  OnEachWorker([](Worker& w) {
    int key = 0;
    for (const Shape& shape :
         {Shape{}, Shape{2, 0, 3}, Shape{3, 5, 7}, Shape{129, 131}, Shape(16, 1)}) {
      const Buffer buffer = w.New(shape);
      w.kv.Init(key, buffer);
      w.WriteGradient(buffer, key);
      w.kv.Push(key, buffer);
      const Tensor pulled = w.kv.Pull(key);
      EXPECT_TRUE(pulled.shape == shape && pulled.dtype == kFloat32 && pulled.device == Device{});
      const auto* first = static_cast<const float*>(pulled.data);
      const auto length = static_cast<std::int64_t>(pulled.size());
      EXPECT_TRUE(Same(Values(first, first + length), w.Total(key, length)));
      ++key;
    }
  });
}

TEST_P(Conformance, AnIntegerAndItsDigitsAreOneKey) {
  OnEachWorker([](Worker& w) {
    const Values initial = w.Init(3, kSmall);
    EXPECT_TRUE(Same(w.Pull("3", kSmall), initial));
  });
}

TEST_P(Conformance, PushPullWorksInPlace) {
  OnEachWorker([](Worker& w) {
    w.Init("w", kLarge);
    int seed = 0;
    for (const Buffer& buffer : {w.New({kLarge}), w.Empty({kLarge})}) {
      w.WriteGradient(buffer, ++seed);
      w.kv.PushPull("w", buffer, buffer);
      EXPECT_TRUE(Same(buffer.Read(), w.Total(seed, kLarge)));
    }
  });
}

TEST_P(Conformance, PushPullLeavesItsGradientsAlone) {
  OnEachWorker([](Worker& w) {
    w.Init("w", kLarge);
    w.kv.SetOptimizer(SGD{.momentum = 0.5, .weight_decay = 0.5, .rescale_grad = 0.5});
    for (const Buffer& gradient : {w.New({kLarge}), w.Empty({kLarge})}) {
      gradient.Write(Pattern(1, kLarge));
      Tensors constant = gradient;
      for (TensorView& view : constant) view.read_only = true;
      w.kv.PushPull("w", constant, w.New({kLarge}));
      EXPECT_TRUE(Same(gradient.Read(), Pattern(1, kLarge)));
    }
  });
}

TEST_P(Conformance, EmptyAndOrdinaryMemoryMixInAnyWay) {
  OnEachWorker([](Worker& w) {
    for (const std::int64_t length : {kSmall, kLarge}) {
      w.Init(length, length);
      // Two bits choose the memory of the last rank, and two that of the others.
      for (int mix = 0; mix < 16; ++mix) {
        const int mine = w.is_last() ? mix % 4 : mix / 4;
        const Buffer gradient = mine % 2 == 1 ? w.Empty({length}) : w.New({length});
        const Buffer out = mine / 2 == 1 ? w.Empty({length}) : w.New({length});
        w.WriteGradient(gradient, mix);
        w.kv.PushPull(length, gradient, out);
        EXPECT_TRUE(Same(out.Read(), w.Total(mix, length))) << "mix " << mix;
      }
    }
  });
}

TEST_P(Conformance, UnalignedViewsAreWrittenToTheirEndsAndNoFurther) {
  OnEachWorker([](Worker& w) {
    constexpr std::int64_t kLength = 2 * kLarge;  // Cut in 16 bits too.
    for (const DType dtype : {kFloat32, kBFloat16}) {
      const std::string small = "small " + std::string(DTypeName(dtype));
      const std::string large = "large " + std::string(DTypeName(dtype));
      w.Init(small, kSmall, dtype);
      w.Init(large, kLength, dtype);
      const std::int64_t first = 1 + w.rank();
      const std::int64_t second = first + kSmall + 2;
      const Shape whole = {second + kLength + 3};
      for (const Buffer& flat : {w.New(whole, dtype), w.Empty(whole, dtype)}) {
        Values expected(flat.view().size(), 99);
        flat.Write(expected);
        const Buffer a = flat.Slice(first, {kSmall});
        const Buffer b = flat.Slice(second, {kLength});
        w.WriteGradient(a, 1);
        w.WriteGradient(b, 2);
        w.kv.PushPull({{small, a, a}, {large, b, b}});
        std::ranges::copy(w.Total(1, kSmall), expected.begin() + first);
        std::ranges::copy(w.Total(2, kLength), expected.begin() + second);
        EXPECT_TRUE(Same(flat.Read(), Rounded(expected, dtype)));
      }
    }
  });
}

TEST_P(Conformance, TheStoreKeepsItsOwnCopyOfAResult) {
  OnEachWorker([](Worker& w) {
    w.Init("w", kLarge);
    const Buffer buffer = w.Empty({kLarge});
    w.WriteGradient(buffer, 1);
    w.kv.PushPull("w", buffer, buffer);
    buffer.Write(Values(kLarge, 99));
    w.Sync();
    EXPECT_TRUE(Same(w.Pull("w", kLarge), w.Total(1, kLarge)));
  });
}

}  // namespace
}  // namespace gradkv::conformance
