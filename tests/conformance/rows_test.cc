// Keys that are built on their owners, and rounds on some of a key's rows.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>
#include <numeric>

#include "harness.h"
#include "rules.h"

namespace gradkv::conformance {
namespace {

using enum DType;
using enum ErrorCode;

using Ids = std::vector<std::int64_t>;
using IdsOf = std::function<Ids(int source)>;

// Large enough to be cut in 16 bits too. The width is odd, so cuts fall inside rows.
constexpr std::int64_t kRows = 907;
constexpr std::int64_t kWidth = 37;

Tensor OnDevice(const Worker& w, int device, const Shape& shape, DType dtype, const void* data) {
  Tensor tensor = w.factory().allocate(w.rank(), device, shape, dtype);
  if (tensor.bytes() > 0) w.factory().copy(tensor.data, data, tensor.bytes());
  return tensor;
}

template <typename T>
Tensor Holding(const Worker& w, const std::vector<T>& values, int device = 0) {
  return OnDevice(w, device, {std::ssize(values)}, DTypeOf<T>(), values.data());
}

Bytes BytesOf(const Worker& w, const Tensor& tensor) {
  Bytes bytes(tensor.bytes());
  if (!bytes.empty()) w.factory().copy(bytes.data(), tensor.data, bytes.size());
  return bytes;
}

Values ValuesOf(const Tensor& on_host) {
  const auto* const first = static_cast<const std::byte*>(on_host.data);
  return Decode(Bytes(first, first + on_host.bytes()), on_host.dtype);
}

Ids Every(std::int64_t rows) {
  Ids ids(static_cast<std::size_t>(rows));
  std::iota(ids.rbegin(), ids.rend(), 0);
  return ids;
}

// Sources differ in how many ids they give, and ids repeat within a source and between sources.
IdsOf Some(int round) {
  return [round](int source) {
    Ids ids;
    for (int i = 0; i < 20 + source; ++i)
      ids.push_back(((i * i * 5) + (source * i) + round) % kRows);
    ids.insert(ids.end(), {kRows - 1, 300, 300});
    return ids;
  };
}

// A key beside its model.
class Table {
 public:
  Table(Worker& w, const Key& key, DType dtype = kFloat32, std::int64_t rows = kRows,
        std::int64_t width = kWidth)
      : model(Pattern(7, static_cast<std::size_t>(rows * width))),
        w_(&w),
        key_(key),
        dtype_(dtype),
        shape_{rows, width} {
    w.kv.Init(key, w.Holding(model.weights, dtype).Slice(0, shape_));
  }

  void Choose(const Optimizer& rule) {
    w_->kv.SetOptimizer(rule, Only({key_}));
    rule_ = rule;
  }

  void PushRows(const IdsOf& ids_of) {
    const auto width = static_cast<std::size_t>(shape_[1]);
    Values sum(model.weights.size());
    std::vector<bool> touched(sum.size());
    std::vector<Tensor> alive;
    Tensors my_ids;
    Tensors my_rows;
    for (int source = 0; source < w_->sources(); ++source) {
      const Ids ids = ids_of(source);
      const Values rows = Pattern(++seed_, ids.size() * width);
      for (std::size_t i = 0; i < rows.size(); ++i) {
        const std::size_t element =
            (static_cast<std::size_t>(ids[i / width]) * width) + (i % width);
        sum[element] += rows[i];
        touched[element] = true;
      }
      const int device = source - w_->source(0);
      if (device < 0 || device >= w_->factory().devices) continue;
      my_ids.push_back(alive.emplace_back(Holding(*w_, ids, device)));
      my_rows.push_back(alive.emplace_back(OnDevice(*w_, device, {std::ssize(ids), shape_[1]},
                                                    dtype_, Encode(rows, dtype_).data())));
    }
    model.StepLazily(rule_, sum, touched);
    w_->kv.PushRows(key_, my_ids, my_rows);
  }

  void PushAll() {
    const std::int64_t length = std::ssize(model.weights);
    const int seed = static_cast<int>(++seed_);
    model.Step(rule_, w_->Total(seed, length));
    w_->kv.Push(key_, w_->Gradient(seed, length, dtype_).Slice(0, shape_));
  }

  // Reads every row, last first.
  testing::AssertionResult Matches() {
    const Values backwards = ValuesOf(w_->kv.PullRows(key_, Holding(*w_, Every(shape_[0]))));
    Values actual;
    for (auto end = backwards.end(); end != backwards.begin(); end -= shape_[1]) {
      actual.insert(actual.end(), end - shape_[1], end);
    }
    testing::AssertionResult result = Near(actual, model.weights, dtype_);
    if (dtype_ != kFloat32 && !HasMaster(rule_)) model.weights = actual;
    return result << " in " << key_.name();
  }

  Model model;

 private:
  Worker* w_;
  Key key_;
  DType dtype_;
  Shape shape_;
  Optimizer rule_ = Sum{};
  std::uint64_t seed_ = 0;
};

Values BuiltAlone(const Initializer& initializer, std::int64_t length, DType dtype = kFloat32) {
  Values values;
  const auto local = [](const StoreOptions& options) { return Store::Create("local", options); };
  RunRanks({.name = "alone", .create = local}, [&](Worker& w) {
    w.kv.Init("reference", {length}, dtype, initializer);
    values = w.Pull("reference", length, dtype);
  });
  return values;
}

// Kolmogorov's statistic, which a true sample exceeds 1.95 with once in a thousand times.
double Misfit(Values sample, const std::function<double(double)>& cumulative) {
  std::ranges::sort(sample);
  const auto n = static_cast<double>(sample.size());
  double most = 0;
  for (std::size_t i = 0; i < sample.size(); ++i) {
    most = std::max(most, std::abs(cumulative(sample[i]) - (static_cast<double>(i) / n)));
  }
  return most * std::sqrt(n);
}

TEST(Initializers, FollowTheirDistributions) {
  EXPECT_LT(Misfit(BuiltAlone(Normal{.std = 3, .mean = -2, .seed = 1}, 200000),
                   [](double x) { return std::erfc(-(x + 2) / 3 / std::numbers::sqrt2) / 2; }),
            1.95);
  const Values uniform = BuiltAlone(Uniform{.scale = 0.5, .seed = 1}, 200000);
  EXPECT_LT(Misfit(uniform, [](double x) { return x + 0.5; }), 1.95);
  EXPECT_LE(std::max(std::ranges::max(uniform), -std::ranges::min(uniform)), 0.5);
}

TEST(Initializers, NeitherNeighboursNorSeedsAreCorrelated) {
  constexpr std::int64_t kLength = 100000;
  const Values first = BuiltAlone(Normal{.std = 1, .seed = 0}, kLength);
  for (const std::uint64_t seed : {0, 1}) {
    const Values second = BuiltAlone(Normal{.std = 1, .seed = seed}, kLength + 1024);
    for (const int lag : {0, 1, 2, 64, 1024}) {
      const double product = std::inner_product(first.begin(), first.end(), &second[lag], 0.0);
      EXPECT_NEAR(product / kLength, seed == 0 && lag == 0 ? 1 : 0, 0.015) << seed << ", " << lag;
    }
  }
}

TEST_P(Conformance, AnInitializerGivesTheSameValuesUnderAnySharding) {
  constexpr std::int64_t kLength = std::int64_t{1801} * kWidth;  // Several of a server's chunks.
  const std::vector<Initializer> initializers = {Normal{.std = 2, .seed = 5}, Uniform{.seed = 6}};
  const std::vector<Values> expected = {BuiltAlone(initializers[0], kLength),
                                        BuiltAlone(initializers[1], kLength)};
  OnEachWorker([&](Worker& w) {
    for (const std::size_t i : {0, 1}) {
      const DType dtype = i == 0 ? kFloat32 : kBFloat16;
      w.kv.Init(i, {kLength / kWidth, kWidth}, dtype, initializers[i]);
      EXPECT_TRUE(Same(ValuesOf(w.kv.Pull(i)), Rounded(expected[i], dtype)));
    }
    w.kv.Init("constant", {kLarge}, kFloat64, Constant{0.1});
    EXPECT_TRUE(Same(w.Pull("constant", kLarge, kFloat64), Values(kLarge, 0.1)));
  });
}

TEST_P(EachKind, EveryRuleChangesOnlyThePushedRowsAndTheirState) {
  OnEachWorker([](Worker& w) {
    int key = 0;
    for (const Optimizer& rule : EveryOption()) {
      Table table(w, ++key, kFloat32, kRows, 3);
      table.Choose(rule);
      for (const int round : {1, 2, 1}) table.PushRows(Some(round));
      EXPECT_TRUE(table.Matches());
    }
  });
}

TEST_P(EachKind, RowsOfSixteenBitKeysAreSummedAndUpdatedInFloat32) {
  OnEachWorker([](Worker& w) {
    int key = 0;
    for (const DType dtype : {kFloat16, kBFloat16}) {
      for (const bool master : {false, true}) {
        for (const Optimizer& rule : EachRule(master)) {
          Table table(w, ++key, dtype, kRows, 1);
          table.Choose(rule);
          for (const int round : {1, 2, 1}) {
            table.PushRows(Some(round));
            EXPECT_TRUE(table.Matches());
          }
        }
      }
    }
  });
}

TEST_P(EachKind, WithNoRuleRowsAreReplacedByTheirSum) {
  OnEachWorker([](Worker& w) {
    for (const DType dtype : {kFloat32, kFloat64, kBFloat16}) {
      Table table(w, std::string(DTypeName(dtype)), dtype);
      table.PushRows(Some(1));
      EXPECT_TRUE(table.Matches());
    }
    constexpr std::int64_t kBeyondDouble = (std::int64_t{1} << 55) + 1;
    w.kv.Init("counts", {kLarge}, kInt64, Constant{-3});
    w.kv.PushRows("counts", Holding(w, Ids{5, 5}), Holding(w, Ids{kBeyondDouble, 2}));
    const Ids expected = {-3, (kBeyondDouble + 2) * w.factory().workers};
    const Tensor pulled = w.kv.PullRows("counts", Holding(w, Ids{kLarge - 1, 5}));
    EXPECT_EQ(std::memcmp(pulled.data, expected.data(), pulled.bytes()), 0);
  });
}

TEST_P(EachKind, RowsMayStraddleOwnersChunksAndMessages) {
  OnEachWorker([](Worker& w) {
    for (const Shape& shape : {Shape{4, 70001}, Shape{70001, 1}}) {
      Table table(w, shape[0], kFloat32, shape[0], shape[1]);
      table.Choose(AdaGrad{.lr = 0.5, .initial_accumulator_value = 1});
      table.PushRows([&](int source) { return source == 0 ? Every(shape[0]) : Ids{1}; });
      table.PushRows([](int) { return Ids{2}; });
      EXPECT_TRUE(table.Matches());
    }
  });
}

TEST_P(Conformance, EmptyAndDenseRoundsShareTheKeysStateAndStepCount) {
  OnEachWorker([](Worker& w) {
    for (const bool dense_first : {false, true}) {
      Table table(w, dense_first ? "dense first" : "rows first");
      table.Choose(Adam{.lr = 0.1, .beta2 = 0.5});
      if (dense_first) table.PushAll();
      table.PushRows([](int) { return Ids(); });
      table.PushRows([&](int source) { return source == w.sources() - 1 ? Ids{0} : Ids(); });
      table.PushAll();
      table.PushRows(Some(1));
      EXPECT_TRUE(table.Matches());
      table.PushRows(Some(2));
    }
  });
}

TEST_P(EachKind, MomentumMayBeginInADenseRoundAfterRows) {
  OnEachWorker([](Worker& w) {
    w.kv.Init("w", Shape{kLarge}, kFloat32, Constant{});
    w.kv.SetOptimizer(SGD{.lr = 1});
    w.kv.PushRows("w", Holding(w, Ids{0}), Holding(w, std::vector{0.0F}));
    w.kv.SetOptimizer(SGD{.lr = 1, .momentum = 0.5, .dampening = 0.5, .maximize = true});
    EXPECT_TRUE(Same(w.Round("w", 1, kLarge), w.Total(1, kLarge)));  // The first is undamped.
  });
}

TEST_P(EachKind, ADensePullSeesEarlierPushesOfRows) {
  OnEachWorker([](Worker& w) {
    Table table(w, "t");
    for (const int round : {1, 2}) {
      table.PushRows(Some(round));
      EXPECT_TRUE(Same(ValuesOf(w.kv.Pull("t")), table.model.weights));
    }
  });
}

TEST_P(EachKind, RowsComeInTheOrderAskedForIdsOfAnyTypeAndShape) {
  OnEachWorker([](Worker& w) {
    const Values all = Pattern(1, std::size_t{100} * 2 * 3);
    w.kv.Init("t", w.Holding(all).Slice(0, {100, 2, 3}));
    Values expected;
    for (const int id : {99, 0, 7, 99}) {
      expected.insert(expected.end(), &all[id * 6L], &all[(id * 6L) + 5] + 1);
    }
    for (const DType dtype : {kInt8, kUInt8, kInt16, kUInt16, kInt32, kUInt32, kInt64, kUInt64}) {
      Bytes bytes(4 * DTypeSize(dtype));
      bytes[0] = bytes[3 * DTypeSize(dtype)] = std::byte{99};
      bytes[2 * DTypeSize(dtype)] = std::byte{7};
      const Buffer ids = w.New({2, 2}, dtype);
      for (int device = 0; device < w.factory().devices; ++device) ids.Write(device, bytes);
      const Buffer out = w.New({2, 2, 2, 3});
      w.kv.PullRows("t", ids, out);
      EXPECT_TRUE(Same(out.Read(), expected)) << DTypeName(dtype);
    }
    EXPECT_EQ(w.kv.PullRows("t", Holding(w, Ids())).shape, (Shape{0, 2, 3}));
  });
}

TEST_P(SeveralWorkers, OneRankPullsRowsAloneAndAfterTheOthersHaveClosed) {
  for (const int reader : {0, GetParam().workers - 1}) {
    OnEachWorker([reader](Worker& w) {
      Table table(w, "t");
      table.Choose(SGD{.lr = 0.5});
      table.PushRows(Some(1));
      if (w.rank() == reader) {
        EXPECT_TRUE(table.Matches());  // The others have gone on to the next round.
      }
      table.PushRows(Some(2));
      if (w.rank() != reader) w.kv.Close();
      w.Sync();
      if (w.rank() != reader) return;
      EXPECT_TRUE(table.Matches());
    });
  }
}

TEST_P(SeveralWorkers, RowsOfSeveralKeysMayBePushedInAnyOrder) {
  OnEachWorker([](Worker& w) {
    std::vector<Table> tables = {{w, "a"}, {w, "b"}};
    if (w.is_last()) std::ranges::reverse(tables);
    for (Table& table : tables) {
      for (const int round : {1, 2}) table.PushRows(Some(round));
    }
    for (Table& table : tables) EXPECT_TRUE(table.Matches());
  });
}

// https://github.com/apache/mxnet/pull/11940
TEST_P(EachKind, RefusedRowsChangeNothingAndMakeNoRound) {
  OnEachWorker([](Worker& w) {
    Table table(w, "t");
    table.Choose(Adam{.lr = 0.1});
    w.kv.Init("scalar", {}, kFloat32, Constant{});
    const Tensor good = Holding(w, Ids{1, 2});
    const Tensor rows = w.New({2, kWidth}).view();
    const Bytes junk = BytesOf(w, rows);
    const auto refuses = [&](const Tensors& ids, const Tensors& given, const std::string& phrase) {
      ExpectError(kInvalidArgument, {"\"t\"", phrase}, [&] { w.kv.PushRows("t", ids, given); });
      ExpectError(kInvalidArgument, {"\"t\"", phrase}, [&] { w.kv.PullRows("t", ids, given); });
    };
    if (w.is_last()) {
      constexpr std::uint64_t kHuge = std::numeric_limits<std::uint64_t>::max();
      refuses(Holding(w, Ids{1, kRows}), rows, "907 at position 1, and the key has 907 rows");
      refuses(Holding(w, Ids{1, -1}), rows, "-1 at position 1");
      refuses(Holding(w, std::vector<std::uint64_t>{1, kHuge}), rows, std::to_string(kHuge));
      refuses(Holding(w, std::vector<float>{1, 2}), rows, "integers");
      refuses(good, w.New({3, kWidth}).view(), "[2,37]");
      refuses(good, w.New({2 * kWidth}).view(), "[2,37]");
      refuses(good, w.New({2, kWidth}, kFloat16).view(), "float16");
      refuses({good, good}, rows, "one of each");
      ExpectError(kNotFound, {"\"u\""}, [&] { w.kv.PushRows("u", good, rows); });
      ExpectError(kInvalidArgument, {"no rows"}, [&] { w.kv.PullRows("scalar", good); });
      ExpectError(kInvalidArgument, {"std"},
                  [&] { w.kv.Init("u", {2}, kFloat32, Normal{.std = -1}); });
      ExpectError(kInvalidArgument, {"int32"}, [&] { w.kv.Init("u", {2}, kInt32, Uniform{}); });
      ExpectError(kInvalidArgument, {"-2"}, [&] { w.kv.Init("u", {-2}, kFloat32, Normal{}); });
      ExpectError(kAlreadyExists, {"\"t\""}, [&] { w.kv.Init("t", {2}, kFloat32, Normal{}); });
      EXPECT_TRUE(BytesOf(w, rows) == junk);
    }
    table.PushRows(Some(1));
    EXPECT_TRUE(table.Matches());
  });
}

TEST_P(SeveralWorkers, RanksMustAgreeOnInitializersAndOnTheRuleOfARoundOfRows) {
  OnEachWorker([](Worker& w) {
    ExpectError(kFailedPrecondition, {"seed=0", "seed=1"},
                [&] { w.kv.Init("t", {kRows}, kFloat32, Normal{.seed = w.is_last() ? 1U : 0U}); });
    Table table(w, "t");
    table.Choose(SGD{.lr = 0.5});
    w.Sync();
    if (w.is_last()) table.Choose(SGD{.lr = 0.25});
    ExpectError(kFailedPrecondition, {"\"t\"", RankName(0), RankName(w.last_rank())}, [&] {
      table.PushRows(Some(1));
      table.Matches();
    });
  });
}

TEST_P(SeveralWorkers, RowsAgainstADensePushFailInsteadOfHanging) {
  OnEachWorker(DisownThreads, [](Worker& w) {
    Table table(w, "t");
    w.Sync();
    ExpectError(kAborted, {"\"t\"", "rows"}, [&] {
      w.is_last() ? table.PushAll() : table.PushRows(Some(1));
      table.Matches();
    });
  });
}

TEST_P(SeveralWorkers, ARoundOfRowsThatNeedsADepartedRankNamesIt) {
  OnEachWorker([](Worker& w) {
    Table table(w, "t");
    w.Sync();
    if (w.is_last()) return;
    ExpectError(kAborted, {RankName(w.last_rank()), "\"t\""}, [&] {
      table.PushRows(Some(1));
      table.Matches();
    });
  });
}

}  // namespace
}  // namespace gradkv::conformance
