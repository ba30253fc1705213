// Choosing a backend by name, and plugging in one's own.
#include <memory>

#include "gradkv/backend.h"
#include "harness.h"

namespace gradkv::conformance {
namespace {

using enum ErrorCode;

// Writes down the calls that reach it.
class Recorder final : public Backend, public BackendMemory {
 public:
  static std::vector<std::string>& Calls() {
    static std::vector<std::string> calls;
    return calls;
  }

  std::vector<std::string> AllGather(std::string_view /*call*/, std::string_view message) override {
    return {std::string(message)};
  }
  void Init(std::span<const NewKey> keys) override {
    for (const NewKey& key : keys) Calls().push_back("init " + key.name);
  }
  void SetRule(std::span<const KeyId> /*keys*/, const Optimizer& /*optimizer*/,
               RuleChange /*change*/) override {
    Calls().emplace_back("rule");
  }
  void Broadcast(std::span<const Entry> /*entries*/) override {}
  std::shared_ptr<Pending> Submit(Request request) override {
    for (const Transfer& transfer : request.transfers) {
      const auto lr = static_cast<int>(std::get<SGD>(transfer.optimizer).lr);
      Calls().push_back("key " + std::to_string(transfer.key) + " at " + std::to_string(lr));
    }
    return std::make_shared<Finished>();
  }
  Tensor Empty(const Shape& shape, DType dtype, std::string_view /*place*/) override {
    return HostTensor(shape, dtype);
  }
  BackendMemory& memory() override { return *this; }
  std::map<int, std::vector<MemoryUsage>> Usage() override { return {}; }
  void ResetPeak() override {}
  void Close(bool /*haste*/) override { Calls().emplace_back("close"); }

 private:
  class Finished final : public Pending {
   public:
    void Wait() override {}
    bool Done() override { return true; }
  };
};

StoreOptions Alone() { return {.rank = 0, .world_size = 1}; }

std::shared_ptr<Backend> MakeRecorder(const StoreOptions& /*options*/) {
  return std::make_shared<Recorder>();
}

TEST(Registry, ARegisteredBackendGetsOnlyCheckedCalls) {
  static int runs = 0;  // A name cannot be unregistered, and the test may be repeated.
  const std::string name = "recorder" + std::to_string(runs++);
  RegisterBackend(name, MakeRecorder);
  Recorder::Calls().clear();
  Store kv = Store::Create(name, Alone());
  EXPECT_EQ(kv.type(), name);

  const Tensor tensor = HostTensor({2}, DType::kFloat32);
  kv.Init({{"a", tensor}, {"b", tensor}});
  kv.SetOptimizer(SGD{.lr = 1});
  kv.SetOptimizer(SGD{.lr = 2});
  ExpectError(kInvalidArgument, {}, [&] { kv.Push("a", HostTensor({3}, DType::kFloat32)); });
  kv.PushPull("b", tensor, tensor);
  kv.Close();
  const std::vector<std::string> expected = {"init a", "init b", "rule", "key 1 at 2", "close"};
  EXPECT_EQ(Recorder::Calls(), expected);
}

TEST(Registry, ATakenNameIsRefused) {
  ExpectError(kAlreadyExists, {"local"}, [] { RegisterBackend("local", MakeRecorder); });
}

TEST(Registry, AnUnknownBackendIsRefusedWithTheChoices) {
  ExpectError(kInvalidArgument, {"\"locl\"", "local"}, [] { Store::Create("locl", Alone()); });
}

}  // namespace
}  // namespace gradkv::conformance
