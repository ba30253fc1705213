// Save and Load. tests/checkpoints has the files' format, damage and faults.
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "harness.h"
#include "rules.h"

namespace gradkv::conformance {
namespace {

using enum DType;
using enum ErrorCode;

// Made before the ranks start, so that forked ones agree on its name.
class Folder {
 public:
  Folder() = default;
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() { std::filesystem::remove_all(path); }

  const std::filesystem::path path =
      testing::TempDir() + "gradkv-checkpoint-" + std::to_string(getpid());
};

// https://github.com/pytorch/pytorch/issues/124133
TEST_P(Conformance, TrainingGoesOnFromACheckpointInANewStoreAndInALiveOne) {
  const Folder folder;
  const Adam rule{.lr = 0.1, .beta2 = 0.5, .amsgrad = true, .master_weights = true};
  const std::vector<std::pair<std::int64_t, DType>> keys = {
      {kLarge, kFloat32}, {kSmall, kBFloat16}, {0, kFloat32}};
  const std::string metadata = "round \"2\"\n";

  OnEachWorker([&](Worker& w) {
    for (const auto& [length, dtype] : keys)
      w.kv.Init(length, w.Holding(Pattern(1, length), dtype));
    w.kv.SetOptimizer(rule);
    for (const int round : {1, 2}) {
      for (const auto& [length, dtype] : keys) w.kv.Push(length, w.Gradient(round, length, dtype));
    }
    w.kv.Save(folder.path, w.rank() == 0 ? metadata : "");
  });

  OnEachWorker([&](Worker& w) {
    for (int load = 0; load < 2; ++load) {
      EXPECT_EQ(w.kv.Load(folder.path), metadata);
      for (const auto& [length, dtype] : keys) {
        Model model(Pattern(1, length));
        for (const int round : {1, 2}) model.Step(rule, w.Total(round, length));
        EXPECT_TRUE(Near(w.Pull(length, length, dtype), model.weights, dtype));
        model.Step(rule, w.Total(3, length));
        EXPECT_TRUE(Near(w.Round(length, 3, length, dtype), model.weights, dtype));
      }
    }
  });
}

TEST_P(EachKind, ACheckpointKeepsEveryRuleAndOptionBitForBit) {
  const Folder folder;
  OnEachWorker([&](Worker& w) {
    const std::vector<Optimizer> rules = EveryOption();
    std::vector<Values> unbroken;
    for (std::size_t key = 0; key < rules.size(); ++key) {
      w.Init(key, kSmall);
      w.kv.SetOptimizer(rules[key], Only({key}));
      w.Round(key, 1, kSmall);
    }
    w.kv.Save(folder.path);
    for (std::size_t key = 0; key < rules.size(); ++key)
      unbroken.push_back(w.Round(key, 2, kSmall));
    w.kv.SetOptimizer(Sum{}, {.reset = true});
    w.kv.Load(folder.path);
    for (std::size_t key = 0; key < rules.size(); ++key) {
      EXPECT_TRUE(Same(w.Round(key, 2, kSmall), unbroken[key])) << "rule " << key;
    }
  });
}

TEST_P(EachKind, ACheckpointKeepsKeysAndMetadataThatAreNotText) {
  const Folder folder;
  OnEachWorker([&](Worker& w) {
    // No character, an overlong one, a surrogate, and one past Unicode's last.
    for (const char* const bytes : {"\xff", "\xc0\x80", "\xed\xa0\x80", "\xf4\x90\x80\x80"}) {
      const Values saved = w.Init(bytes, kSmall);
      w.kv.Save(folder.path, bytes);
      w.Round(bytes, 1, kSmall);
      EXPECT_EQ(w.kv.Load(folder.path), bytes);
      EXPECT_TRUE(Same(w.Pull(bytes, kSmall), saved));
    }
  });
}

TEST_P(EachKind, ARefusedSaveOrLoadChangesNothing) {
  const Folder folder;
  OnEachWorker([&](Worker& w) {
    w.Init("w", kLarge);
    ExpectError(kNotFound, {folder.path}, [&] { w.kv.Load(folder.path); });
    w.kv.Save(folder.path);
    const Values later = w.Round("w", 1, kLarge);
    for (const auto& entry : std::filesystem::recursive_directory_iterator(folder.path)) {
      if (w.rank() != 0 || entry.path().filename() != "value.safetensors") continue;
      std::fstream(entry.path()).seekp(-4, std::ios::end) << "oops";
    }
    ExpectError(kDataLoss, {"value.safetensors"}, [&] { w.kv.Load(folder.path); });
    EXPECT_TRUE(Same(w.Pull("w", kLarge), later));
  });
}

}  // namespace
}  // namespace gradkv::conformance
