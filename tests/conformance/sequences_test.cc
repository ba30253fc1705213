// Random sequences of every call, against the plain model. GRADKV_TEST_SEEDS says how many.
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <random>

#include "harness.h"

namespace gradkv::conformance {
namespace {

// All ranks draw the same rounds, rule changes and checkpoints. Each draws its own way of making
// the calls, its own reads and its own mistakes.
class RandomCalls {
 public:
  RandomCalls(Worker& w, unsigned seed, std::filesystem::path folder)
      : w_(&w),
        shared_(seed),
        own_((seed * 100) + 1 + static_cast<unsigned>(w.rank())),
        folder_(std::move(folder)) {}

  void Step() {
    const auto choice = shared_() % 40;
    if (keys_.empty() || (choice < 4 && keys_.size() < 8)) {
      AddKey();
    } else if (choice < 6) {
      ChooseRule(AnyKey(shared_));
    } else if (choice < 9) {
      ChangeRate(AnyKey(shared_));
    } else if (choice < 11) {
      w_->kv.Barrier();
    } else if (choice < 13) {
      BeRefusedTogether(AnyKey(shared_));
    } else if (choice < 15) {
      saved_.empty() || shared_() % 3 == 0 ? Save() : Load();
    } else if (choice < 23) {
      PushRows(AnyKey(shared_));
    } else {
      PushSomeKeys();
    }
    if (own_() % 4 == 0) Check(AnyKey(own_));
    if (own_() % 4 == 0) CheckRows(AnyKey(own_));
    if (own_() % 8 == 0) BeRefusedAlone(AnyKey(own_));
    if (own_() % 4 == 0) Collect();
  }

  void Finish() {
    Collect();
    for (const Known& known : keys_) Check(known);
  }

 private:
  using Ids = std::vector<std::int64_t>;

  static constexpr std::int64_t kRowLength = 33;  // Odd, so cuts fall inside rows.

  struct Known {
    int key;
    Shape shape;
    Model model;
    Optimizer rule = Sum{};
  };
  struct Result {
    Buffer out;
    Values expected;
  };

  // A weight near zero may have come from a sum of 64, and keeps that number's rounding.
  static testing::AssertionResult Agree(Values actual, Values expected) {
    for (double& x : actual) x /= 16;
    for (double& x : expected) x /= 16;
    return Near(actual, expected) << " (in sixteens)";
  }

  static Ids AnyIds(const Known& known, std::mt19937& random) {
    Ids ids(random() % 12);
    for (std::int64_t& id : ids) id = static_cast<std::int64_t>(random()) % known.shape[0];
    return ids;
  }

  static std::size_t ElementOf(const Ids& ids, std::size_t i) {
    return (static_cast<std::size_t>(ids[i / kRowLength]) * kRowLength) + (i % kRowLength);
  }

  Known& AnyKey(std::mt19937& random) { return keys_[random() % keys_.size()]; }

  Buffer AnyMemory(const Shape& shape) {
    return own_() % 2 == 0 ? w_->New(shape) : w_->Empty(shape);
  }

  template <typename T>
  Tensor OnDevice(int device, const Shape& shape, const std::vector<T>& values) const {
    Tensor tensor = w_->factory().allocate(w_->rank(), device, shape, DTypeOf<T>());
    if (!values.empty()) w_->factory().copy(tensor.data, values.data(), tensor.bytes());
    return tensor;
  }

  // A third of the keys are large enough to be cut.
  void AddKey() {
    const int key = static_cast<int>(keys_.size());
    const Shape shape = {static_cast<std::int64_t>((key % 3 == 0 ? 500 : 1) + (shared_() % 40)),
                         kRowLength};
    Values values = Pattern(shared_(), static_cast<std::size_t>(shape[0] * kRowLength));
    if (shared_() % 2 == 0) {
      w_->kv.Init(key, w_->Holding(values).Slice(0, shape));
    } else {
      values.assign(values.size(), 0.5);
      w_->kv.Init(key, shape, DType::kFloat32, Constant{0.5});
    }
    keys_.push_back({key, shape, Model(values)});
    ChooseRule(keys_.back());
  }

  void ChooseRule(Known& known) {
    const std::vector<Optimizer> rules = {
        Sum{}, SGD{.lr = 0.01, .momentum = 0.5}, Adam{.lr = 0.1, .beta2 = 0.5, .amsgrad = true},
        RMSProp{.lr = 0.01, .alpha = 0.8, .momentum = 0.5},
        AdaGrad{.lr = 0.1, .lr_decay = 0.1, .initial_accumulator_value = 1}};
    known.rule = rules[shared_() % rules.size()];
    known.model.Reset();
    w_->kv.SetOptimizer(known.rule, Only({known.key}, /*reset=*/true));
  }

  void ChangeRate(Known& known) {
    const double lr = static_cast<double>(shared_() % 10) / 100;
    std::visit(
        [lr](auto& rule) {
          if constexpr (requires { rule.lr; }) rule.lr = lr;
        },
        known.rule);
    w_->kv.SetOptimizer(known.rule, Only({known.key}));
  }

  // The one call that blocks comes last, so that no choice of calls can deadlock.
  void PushSomeKeys() {
    ++seed_;
    std::vector<Known*> chosen;
    for (Known& known : keys_) {
      if (shared_() % 2 == 0) chosen.push_back(&known);
    }
    std::ranges::shuffle(chosen, own_);
    std::vector<Entry> blocking;
    for (Known* known : chosen) {
      known->model.Step(known->rule, w_->Total(seed_, std::ssize(known->model.weights)));
      const Buffer gradient = AnyMemory(known->shape);
      w_->WriteGradient(gradient, seed_);
      const CallOptions options{.priority = static_cast<int>(own_() % 5)};
      const auto way = own_() % 3;
      if (way == 0) {
        w_->kv.Push(known->key, gradient, options);
        continue;
      }
      const Buffer out = own_() % 2 == 0 ? gradient : AnyMemory(known->shape);
      lent_.push_back(gradient);
      results_.push_back({out, known->model.weights});
      if (way == 1) {
        handles_.push_back(w_->kv.PushPullAsync({{known->key, gradient, out}}, options));
      } else {
        blocking.push_back({known->key, gradient, out});
      }
    }
    w_->kv.PushPull(blocking);
  }

  void PushRows(Known& known) {
    Values sum(known.model.weights.size());
    std::vector<bool> touched(sum.size());
    std::vector<Tensor> alive;
    Tensors my_ids;
    Tensors my_rows;
    for (int source = 0; source < w_->sources(); ++source) {
      const Ids ids = AnyIds(known, shared_);
      const Values rows = Pattern(shared_(), ids.size() * kRowLength);
      for (std::size_t i = 0; i < rows.size(); ++i) {
        sum[ElementOf(ids, i)] += rows[i];
        touched[ElementOf(ids, i)] = true;
      }
      const int device = source - w_->source(0);
      if (device < 0 || device >= w_->factory().devices) continue;
      my_ids.push_back(alive.emplace_back(OnDevice(device, {std::ssize(ids)}, ids)));
      my_rows.push_back(alive.emplace_back(OnDevice(device, {std::ssize(ids), kRowLength},
                                                    std::vector<float>(rows.begin(), rows.end()))));
    }
    known.model.StepLazily(known.rule, sum, touched);
    w_->kv.PushRows(known.key, my_ids, my_rows);
  }

  // With pushes still open.
  void Save() {
    saved_note_ = "after seed " + std::to_string(seed_);
    w_->kv.Save(folder_, saved_note_);
    saved_ = keys_;
  }

  // Into this store, whose newer keys stay, or into an empty one.
  void Load() {
    if (shared_() % 3 == 0) {
      Finish();
      w_->kv.Barrier();
      w_->kv.Close();
      StoreOptions options = w_->options();
      options.name = "restart " + std::to_string(++restarts_);
      w_->kv = w_->factory().create(options);
      keys_ = saved_;
    }
    EXPECT_EQ(w_->kv.Load(folder_), saved_note_);
    std::ranges::copy(saved_, keys_.begin());
  }

  void BeRefusedTogether(const Known& known) {
    const auto choice = shared_() % 3;
    if (choice == 0) {
      const Buffer value = w_->New(known.shape);
      ExpectError(ErrorCode::kAlreadyExists, {},
                  [&] { w_->kv.Init({{"unknown", value}, {known.key, value}}); });
    } else if (choice == 1) {
      ExpectError(ErrorCode::kNotFound, {}, [&] { w_->kv.Load(folder_ / "absent"); });
    } else {
      ExpectError(ErrorCode::kNotFound, {}, [&] {
        w_->kv.SetOptimizer(AdamW{}, Only({known.key, "unknown"}, /*reset=*/true));
      });
    }
  }

  // The good half of a call must not take effect either.
  void BeRefusedAlone(const Known& known) {
    const Buffer good = w_->New(known.shape);
    const auto choice = own_() % 3;
    if (choice == 0) {
      ExpectError(ErrorCode::kNotFound, {},
                  [&] { w_->kv.Push({{known.key, good}, {"unknown", good}}); });
    } else if (choice == 1) {
      ExpectError(ErrorCode::kInvalidArgument, {},
                  [&] { w_->kv.PushPull(known.key, good, w_->New(known.shape, DType::kFloat16)); });
    } else {
      const Tensor ids = OnDevice(0, {2}, Ids{0, known.shape[0]});
      const Tensor rows = OnDevice(0, {2, kRowLength}, std::vector<float>(2 * kRowLength, 1));
      ExpectError(ErrorCode::kInvalidArgument, {}, [&] { w_->kv.PushRows(known.key, ids, rows); });
    }
  }

  void Check(const Known& known) {
    const Buffer out = AnyMemory(known.shape);
    w_->kv.Pull(known.key, out);
    EXPECT_TRUE(Agree(out.Read(), known.model.weights)) << "in key " << known.key;
  }

  void CheckRows(const Known& known) {
    const Ids ids = AnyIds(known, own_);
    Values expected(ids.size() * kRowLength);
    for (std::size_t i = 0; i < expected.size(); ++i) {
      expected[i] = known.model.weights[ElementOf(ids, i)];
    }
    const Tensor rows = w_->kv.PullRows(known.key, OnDevice(0, {std::ssize(ids)}, ids));
    const auto* const first = static_cast<const float*>(rows.data);
    EXPECT_TRUE(Agree(Values(first, first + rows.size()), expected)) << "in rows of " << known.key;
  }

  void Collect() {
    for (const Handle& handle : handles_) handle.Wait();
    for (const Result& result : results_) EXPECT_TRUE(Agree(result.out.Read(), result.expected));
    handles_.clear();
    results_.clear();
    lent_.clear();
  }

  Worker* w_;
  std::mt19937 shared_;
  std::mt19937 own_;
  std::filesystem::path folder_;
  int seed_ = 0;
  int restarts_ = 0;
  std::vector<Known> keys_;
  std::vector<Known> saved_;
  std::string saved_note_;
  std::vector<Handle> handles_;
  std::vector<Buffer> lent_;
  std::vector<Result> results_;
};

TEST_P(Conformance, ARandomSequenceOfCallsMatchesThePlainModel) {
  const char* const asked = std::getenv("GRADKV_TEST_SEEDS");
  const unsigned long seeds = asked != nullptr ? std::stoul(asked) : 1;
  const std::filesystem::path folder =
      testing::TempDir() + "gradkv-sequences-" + std::to_string(getpid());
  for (unsigned seed = 1; seed <= seeds && !HasFailure(); ++seed) {
    OnEachWorker([&](Worker& w) {
      RandomCalls calls(w, seed, folder);
      for (int step = 0; step < 90; ++step) {
        SCOPED_TRACE("seed " + std::to_string(seed) + ", step " + std::to_string(step));
        calls.Step();
      }
      calls.Finish();
    });
    std::filesystem::remove_all(folder);
  }
}

}  // namespace
}  // namespace gradkv::conformance
