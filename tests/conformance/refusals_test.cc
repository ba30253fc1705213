// A call with a bad argument says what is wrong, and changes nothing.
#include <cmath>

#include "harness.h"

namespace gradkv::conformance {
namespace {

using enum DType;
using enum ErrorCode;

// Two float32[2,3] keys, "ok" and "w", with some optimizer state. Refused calls name "ok" first, to
// catch a store that acts on one entry before it has checked the next.
class Scene {
 public:
  explicit Scene(Worker& w)
      : gradient(w.New({2, 3})), out(w.New({2, 3})), w_(&w), model_(Pattern(1, 6)) {
    out.Write(model_.weights);
    w.kv.Init({{"ok", out}, {"w", out}});
    w.kv.SetOptimizer(kRule);
    ExpectNothingChanged();
  }

  void ExpectPushRefused(ErrorCode code, const std::vector<std::string>& phrases, const Key& key,
                         const Tensors& value,
                         std::source_location where = std::source_location::current()) {
    const Buffer spare = w_->New({2, 3});
    ExpectError(code, phrases, [&] { w_->kv.Push({{"ok", gradient}, {key, value}}); }, where);
    ExpectExchangeRefused(code, phrases, {key, value, spare}, where);
  }

  void ExpectPullRefused(ErrorCode code, const std::vector<std::string>& phrases, const Key& key,
                         const Tensors& target,
                         std::source_location where = std::source_location::current()) {
    ExpectError(code, phrases, [&] { w_->kv.Pull({{"ok", {}, out}, {key, {}, target}}); }, where);
    ExpectExchangeRefused(code, phrases, {key, gradient, target}, where);
  }

  void ExpectExchangeRefused(ErrorCode code, const std::vector<std::string>& phrases,
                             const Entry& bad,
                             std::source_location where = std::source_location::current()) {
    const std::vector<Entry> entries = {{"ok", gradient, out}, bad};
    ExpectError(code, phrases, [&] { w_->kv.PushPull(entries); }, where);
    ExpectError(code, phrases, [&] { static_cast<void>(w_->kv.PushPullAsync(entries)); }, where);
    ExpectNothingChanged();
  }

  // The next round shows any change to values, state, step counts, rules or open rounds.
  void ExpectNothingChanged() {
    if (round_ > 0) {
      EXPECT_TRUE(Same(out.Read(), Values(6, 99))) << "a refused call wrote its output";
    }
    w_->WriteGradient(gradient, ++round_);
    model_.Step(kRule, w_->Total(round_, 6));
    for (const char* key : {"ok", "w"}) {
      w_->kv.PushPull(key, gradient, out);
      EXPECT_TRUE(Near(out.Read(), model_.weights)) << key;
    }
    out.Write(Values(6, 99));
  }

  Buffer gradient;
  Buffer out;

 private:
  static constexpr Adam kRule{.lr = 0.1};

  Worker* w_;
  Model model_;
  int round_ = 0;
};

// The tensors of `buffer`, with the last one altered.
Tensors Altered(const Buffer& buffer, const std::function<void(TensorView&)>& alter) {
  Tensors tensors = buffer;
  alter(tensors.back());
  return tensors;
}

TEST_P(Conformance, AWrongShapeOrDtypeIsRefused) {
  OnEachWorker([](Worker& w) {
    Scene scene(w);
    const Buffer memory = w.New({2, 4});
    const std::vector<std::pair<std::string, Tensors>> wrong = {
        {"float32[3,2]", memory.Slice(0, {3, 2})},
        {"float32[6]", memory.Slice(0, {6})},
        {"float32[2,4]", memory},
        {"float32[]", memory.Slice(0, {})},
        {"float32[1,3]",
         Altered(memory.Slice(0, {2, 3}), [](TensorView& view) { view.shape[0] = 1; })},
        {"int32[2,3]",
         Altered(memory.Slice(0, {2, 3}), [](TensorView& view) { view.dtype = kInt32; })},
        {"float16[2,3]",
         Altered(memory.Slice(0, {2, 3}), [](TensorView& view) { view.dtype = kFloat16; })},
    };
    for (const auto& [name, tensors] : wrong) {
      scene.ExpectPushRefused(kInvalidArgument, {"\"w\"", name, "float32[2,3]"}, "w", tensors);
      scene.ExpectPullRefused(kInvalidArgument, {"\"w\"", name, "float32[2,3]"}, "w", tensors);
    }
  });
}

TEST_P(Conformance, AnUnknownKeyIsRefused) {
  OnEachWorker([](Worker& w) {
    Scene scene(w);
    scene.ExpectPushRefused(kNotFound, {"\"nope\""}, "nope", scene.gradient);
    scene.ExpectPullRefused(kNotFound, {"\"nope\""}, "nope", w.New({2, 3}));
    ExpectError(kNotFound, {"\"nope\""}, [&] { w.kv.Pull("nope"); });
    ExpectError(kNotFound, {"\"nope\""},
                [&] { w.kv.SetOptimizer(Adam{.lr = 5}, Only({"ok", "nope"})); });
    scene.ExpectNothingChanged();
  });
}

TEST_P(Conformance, AKeyTwiceInOneCallIsRefused) {
  OnEachWorker([](Worker& w) {
    Scene scene(w);
    scene.ExpectPushRefused(kInvalidArgument, {"\"ok\""}, "ok", scene.gradient);
    ExpectError(kInvalidArgument, {"\"3\""},
                [&] { w.kv.Init({{3, scene.out}, {"3", scene.out}}); });
    ExpectError(kNotFound, {}, [&] { w.kv.Pull(3); });
  });
}

TEST_P(Conformance, AMissingTensorIsRefused) {
  OnEachWorker([](Worker& w) {
    Scene scene(w);
    const Buffer memory = w.New({2, 3});
    const Tensors null = Altered(memory, [](TensorView& view) { view.data = nullptr; });
    for (const Tensors& missing : {Tensors(), null}) {
      ExpectError(kInvalidArgument, {"\"new\""}, [&] { w.kv.Init("new", missing); });
      scene.ExpectPushRefused(kInvalidArgument, {"\"w\""}, "w", missing);
      scene.ExpectPullRefused(kInvalidArgument, {"\"w\""}, "w", missing);
    }
  });
}

TEST_P(Conformance, AReadOnlyOutputIsRefused) {
  OnEachWorker([](Worker& w) {
    Scene scene(w);
    const Buffer memory = w.New({2, 3});
    const Tensors constant = Altered(memory, [](TensorView& view) { view.read_only = true; });
    ExpectError(kInvalidArgument, {"read-only"}, [&] { w.kv.Broadcast("b", scene.out, constant); });
    scene.ExpectPullRefused(kInvalidArgument, {"\"w\"", "read-only"}, "w", constant);
  });
}

TEST_P(Conformance, AnOverlappingOutputIsRefused) {
  OnEachWorker([](Worker& w) {
    Scene scene(w);
    const Buffer flat = w.New({7});
    const Buffer spare = w.New({2, 3});
    // Its own gradient but shifted, another key's output, and another key's gradient.
    scene.ExpectExchangeRefused(kInvalidArgument, {"\"w\"", "overlap"},
                                {"w", flat.Slice(0, {2, 3}), flat.Slice(1, {2, 3})});
    scene.ExpectPullRefused(kInvalidArgument, {"overlap"}, "w", scene.out);
    scene.ExpectExchangeRefused(kInvalidArgument, {"overlap"}, {"w", spare, scene.gradient});
  });
}

TEST_P(Conformance, InitOfAnExistingKeyIsRefused) {
  OnEachWorker([](Worker& w) {
    Scene scene(w);
    ExpectError(kAlreadyExists, {"\"w\""},
                [&] { w.kv.Init({{"new", scene.out}, {"w", scene.out}}); });
    ExpectError(kNotFound, {}, [&] { w.kv.Pull("new"); });
    scene.ExpectNothingChanged();
  });
}

TEST_P(Conformance, AnImpossibleShapeIsRefused) {
  OnEachWorker([](Worker& w) {
    constexpr std::int64_t kHuge = std::int64_t{1} << 32;
    const Buffer memory = w.New({1});
    for (const Shape& shape :
         {Shape{-1}, Shape{-2, -3}, Shape{kHuge, kHuge}, Shape{kHuge, kHuge / 4}}) {
      ExpectError(kInvalidArgument, {}, [&] { w.kv.Init("w", memory.Slice(0, shape)); });
      ExpectError(kInvalidArgument, {}, [&] { w.kv.Empty(shape); });
    }
    ExpectError(kNotFound, {}, [&] { w.kv.Pull("w"); });
  });
}

TEST_P(Conformance, ADtypeThatCannotBeSummedMakesNoKey) {
  OnEachWorker([](Worker& w) {
    for (const DType dtype : {kBool, kComplex64, kComplex128}) {
      ExpectError(kInvalidArgument, {"\"w\"", std::string(DTypeName(dtype))},
                  [&] { w.kv.Init("w", w.New({2}, dtype)); });
    }
    ExpectError(kNotFound, {}, [&] { w.kv.Pull("w"); });
  });
}

TEST_P(Conformance, EachStatedLimitIsNamed) {
  OnEachWorker([](Worker& w) {
    Scene scene(w);
    w.kv.Init(std::string(256, 'k'), scene.out);
    ExpectError(kResourceExhausted, {"256"}, [&] { w.kv.Init(std::string(257, 'k'), scene.out); });
    ExpectError(kResourceExhausted, {"16"}, [&] { w.kv.Init("deep", w.New(Shape(17, 1))); });
    scene.ExpectPushRefused(kResourceExhausted, {"32"}, "w",
                            std::vector<TensorView>(33, scene.gradient.view()));
  });
}

TEST_P(SeveralWorkers, AFullQueueRefusesAnAsyncCallAndLosesNoOther) {
  OnEachWorker([](Worker& w) {
    constexpr int kCalls = 1 + 4096;  // One open, and the rest behind it.
    w.kv.Init("w", w.Holding({0}));
    w.kv.SetOptimizer(SGD{.lr = 1});
    const Buffer one = w.Holding({1});
    const Buffer outs = w.New({kCalls + 1});
    const auto submit = [&](int call) {
      return w.kv.PushPullAsync({{"w", one, outs.Slice(call, {1})}});
    };
    if (w.rank() != 0) w.Sync();
    Values expected;
    for (int call = 0; call < kCalls; ++call) {
      static_cast<void>(submit(call));
      expected.push_back(-(call + 1.0) * w.sources());
    }
    if (w.rank() == 0) {
      ExpectError(kResourceExhausted, {"096"}, [&] { submit(kCalls); });
      w.Sync();
    }
    EXPECT_TRUE(Same(w.Pull("w", 1), {expected.back()}));
    EXPECT_TRUE(Same(outs.Slice(0, {kCalls}).Read(), expected));
  });
}

TEST_P(Conformance, ABadHyperparameterIsRefusedByName) {
  OnEachWorker([](Worker& w) {
    Scene scene(w);
    const double nan = std::nan("");
    const std::vector<std::pair<std::string, Optimizer>> bad = {
        {"lr", SGD{.lr = -1}},
        {"momentum", SGD{.momentum = -1}},
        {"weight_decay", SGD{.weight_decay = -1}},
        {"nesterov", SGD{.nesterov = true}},
        {"nesterov", SGD{.momentum = 0.9, .dampening = 0.1, .nesterov = true}},
        {"alpha", RMSProp{.alpha = -1}},
        {"eps", RMSProp{.eps = -1}},
        {"lr", Adam{.lr = nan}},
        {"beta", Adam{.beta1 = 1}},
        {"beta", AdamW{.beta2 = -0.1}},
        {"rescale_grad", Adam{.rescale_grad = nan}},
        {"clip_gradient", Adam{.clip_gradient = -1}},
        {"clip_gradient", Adam{.clip_gradient = nan}},
        {"lr_decay", AdaGrad{.lr_decay = -1}},
        {"initial_accumulator_value", AdaGrad{.initial_accumulator_value = -1}},
    };
    for (const auto& entry : bad) {
      ExpectError(kInvalidArgument, {entry.first},
                  [&] { w.kv.SetOptimizer(entry.second, {.reset = true}); });
    }
    scene.ExpectNothingChanged();
  });
}

TEST_P(Conformance, AnotherRuleWithoutResetIsRefused) {
  OnEachWorker([](Worker& w) {
    Scene scene(w);
    for (const Optimizer& rule :
         std::vector<Optimizer>{SGD{}, AdamW{}, Adam{.master_weights = true}}) {
      ExpectError(kFailedPrecondition, {"reset"}, [&] { w.kv.SetOptimizer(rule); });
      ExpectError(kFailedPrecondition, {"\"w\"", "reset"},
                  [&] { w.kv.SetOptimizer(rule, Only({"w"})); });
    }
    scene.ExpectNothingChanged();
  });
}

TEST_P(Conformance, AnOptimizerForAFloat64OrIntegerKeyIsRefused) {
  OnEachWorker([](Worker& w) {
    Scene scene(w);
    for (const DType dtype : {kFloat64, kInt32, kUInt8}) {
      const std::string name(DTypeName(dtype));
      const std::string key = "count " + std::to_string(DTypeSize(dtype));
      w.kv.Init(key, w.New({2}, dtype));
      ExpectError(kInvalidArgument, {key, name},
                  [&] { w.kv.SetOptimizer(SGD{}, Only({"ok", key}, /*reset=*/true)); });
    }
    scene.ExpectNothingChanged();
  });
}

TEST_P(Conformance, ABroadcastIntoAnotherShapeIsRefused) {
  OnEachWorker([](Worker& w) {
    Scene scene(w);
    ExpectError(kInvalidArgument, {"\"b\"", "float32[2,3]", "float32[6]"}, [&] {
      w.kv.Broadcast({{"a", scene.gradient, scene.out}, {"b", scene.gradient, w.New({6})}});
    });
    scene.ExpectNothingChanged();
  });
}

TEST_P(SeveralWorkers, ARefusalOnOneRankDoesNotDisturbTheOthers) {
  OnEachWorker([](Worker& w) {
    Scene scene(w);
    if (w.is_last()) {
      ExpectError(kInvalidArgument, {},
                  [&] { w.kv.Push({{"ok", scene.gradient}, {"w", w.New({5})}}); });
    }
    scene.ExpectNothingChanged();
  });
}

TEST_P(Conformance, AClosedStoreRefusesEveryCallButClose) {
  OnEachWorker([](Worker& w) {
    const Buffer buffer = w.New({2});
    w.kv.Init("w", buffer);
    w.kv.Close();
    const std::vector<std::function<void()>> calls = {
        [&] { w.kv.Init("new", buffer); },
        [&] { w.kv.SetOptimizer(SGD{}); },
        [&] { w.kv.Push("w", buffer); },
        [&] { w.kv.Pull("w", buffer); },
        [&] { w.kv.PushPull("w", buffer, buffer); },
        [&] { static_cast<void>(w.kv.PushPullAsync({{"w", buffer, buffer}})); },
        [&] { w.kv.Broadcast("b", buffer, buffer); },
        [&] { w.kv.Barrier(); },
        [&] { w.kv.Empty({2}); },
    };
    for (const auto& call : calls) ExpectError(kFailedPrecondition, {"closed"}, call);
    w.kv.Close();
  });
}

}  // namespace
}  // namespace gradkv::conformance
