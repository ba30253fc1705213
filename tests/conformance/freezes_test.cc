// Freeze, time out, thaw. Tensors are freed in between, so AddressSanitizer sees any late access.
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

#include "gpu_factories.h"
#include "harness.h"
#include "server_factories.h"
#include "server_process.h"

namespace gradkv::conformance {
namespace {

using enum ErrorCode;
using namespace std::chrono_literals;

void Freeze(pid_t pid) {
  ASSERT_EQ(kill(pid, SIGSTOP), 0);
  for (std::string stat; stat.find(") T ") == std::string::npos;) {
    std::this_thread::sleep_for(1ms);
    ASSERT_TRUE(std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/stat"), stat));
  }
}

void MakeRankZeroImpatient(StoreOptions& options) {
  if (options.rank == 0) options.timeout = 2s;
}

// One of each kind, with two processes, as a thread cannot be frozen alone.
std::vector<Factory> Pairs() {
  const auto local = [](const StoreOptions& options) { return Store::Create("local", options); };
  std::vector<Factory> pairs = {
      {.name = "local_2_processes", .workers = 2, .processes = true, .create = local},
      OnEmulated("device", 2, 1, /*processes=*/true)};
  for (const Factory& factory : ServerFactories()) {
    if (factory.workers == 2 && factory.cuda_gpus == 0) pairs.push_back(factory);
  }
  return pairs;
}

class Freezes : public Conformance {};

TEST_P(Freezes, AThawedWorkerTouchesNothingThatWasGivenBack) {
  OnEachWorker(MakeRankZeroImpatient, [](Worker& w) {
    w.Init("w", kLarge);
    const auto sleeper = static_cast<pid_t>(w.Gather({static_cast<double>(getpid())}).back()[0]);
    const Buffer shared = w.Empty({kLarge});
    w.WriteGradient(shared, 1);
    const auto train = [&] {
      w.kv.PushPull("w", w.Gradient(1, kLarge), shared);
      w.Round("w", 2, kLarge);  // Servers need no more of the sleeper for the first.
    };
    if (w.is_last()) {
      const Handle open = w.kv.PushPullAsync({{"w", shared, shared}});
      w.Sync();
      w.Sync();  // It is frozen here, with a round to run when it wakes.
      ExpectError(kDeadlineExceeded, {RankName(w.rank())}, [&] {
        open.Wait();
        w.Round("w", 2, kLarge);
      });
      w.kv.Close();
      w.Sync();
      return;
    }
    w.Sync();
    Freeze(sleeper);
    ExpectError(kDeadlineExceeded, {"\"w\"", RankName(w.last_rank())}, train);
    shared.Write(Values(kLarge, 99));
    kill(sleeper, SIGCONT);
    w.Sync();
    w.Sync();
    EXPECT_TRUE(Same(shared.Read(), Values(kLarge, 99)));
  });
}

INSTANTIATE_TEST_SUITE_P(Backends, Freezes, testing::ValuesIn(Pairs()),
                         testing::PrintToStringParamName());

#ifdef GRADKV_SERVER_PROGRAM
TEST(FrozenServer, TheNetworkLetsGoOfTensorsBeforeTheCallThrows) {
  const ServerProcess server({});
  InAChild([&] {
    const Shape shape = {8'000'000};  // More than the sockets' buffers hold.
    StoreOptions options{.rank = 0, .world_size = 1, .timeout = 3s};
    options.servers = {server.address()};
    Store kv = Store::Create("distributed", options);
    {
      const Tensor gradient = HostTensor(shape, DType::kFloat32);
      const Tensor out = HostTensor(shape, DType::kFloat32);
      kv.Init("w", shape, DType::kFloat32, Constant{0});
      Freeze(server.pid());
      ExpectError(kDeadlineExceeded, {server.address()}, [&] { kv.PushPull("w", gradient, out); });
    }
    kill(server.pid(), SIGCONT);

    // By the end of another job, the server has read and answered whatever it could of the first.
    options.timeout = 60s;
    Store next = Store::Create("distributed", options);
    const Tensor tensor = HostTensor(shape, DType::kFloat32);
    next.Init("w", tensor);
    next.PushPull("w", tensor, tensor);
  });
  EXPECT_FALSE(server.Ending());
}
#endif

}  // namespace
}  // namespace gradkv::conformance
