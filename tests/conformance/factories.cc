#include <utility>
#include <vector>

#include "gpu_factories.h"
#include "harness.h"
#include "server_factories.h"

namespace gradkv::conformance {
namespace {

constexpr bool kProcesses = true;
constexpr bool kShareOneGpu = true;

Store Local(const StoreOptions& options) { return Store::Create("local", options); }

// A backend joins the suite with a line here.
std::vector<Factory> Factories() {
  std::vector<Factory> factories = {
      {.name = "local_1", .create = Local},
      {.name = "local_1x3", .devices = 3, .create = Local},
      {.name = "local_2_processes", .workers = 2, .processes = true, .create = Local},
      {.name = "local_3", .workers = 3, .create = Local},
      {.name = "local_2x2", .workers = 2, .devices = 2, .create = Local},
      OnEmulated("local", 2, 2),
      OnEmulated("device", 1, 1),
      OnEmulated("device", 1, 2),
      OnEmulated("device", 1, 3),
      OnEmulated("device", 1, 8),
      OnEmulated("device", 1, 16),
      OnEmulated("device", 3, 2),
      OnEmulated("device", 2, 1, kProcesses),
      OnEmulated("device", 3, 1, kProcesses),
      OnEmulated("device", 8, 1, kProcesses),
      OnEmulated("device", 2, 8, kProcesses),
      OnEmulated("offload", 4, 1),
      OnCuda("offload", 1, 1),
      OnCuda("offload", 2, 1),
      OnCuda("local", 1, 2),
      OnCuda("local", 2, 1, kShareOneGpu),
      OnCuda("device", 1, 1),
      OnCuda("device", 1, 2),
      OnCuda("device", 2, 1),
      OnCuda("device", 2, 1, kShareOneGpu),
  };
  for (Factory& factory : ServerFactories()) factories.push_back(std::move(factory));
  return factories;
}

auto Those(bool (*wanted)(const Factory&)) {
  std::vector<Factory> factories = Factories();
  std::erase_if(factories, [wanted](const Factory& factory) { return !wanted(factory); });
  return testing::ValuesIn(factories);
}

bool HasSeveralWorkers(const Factory& factory) { return factory.workers > 1; }
bool StandsForItsKind(const Factory& factory) {
  return factory.cuda_gpus > 0 ? factory.devices == 2 : factory.workers * factory.devices == 3;
}
bool HasBuckets(const Factory& factory) { return factory.buckets; }
bool HasCudaTensors(const Factory& factory) { return factory.cuda_gpus > 0; }

constexpr testing::PrintToStringParamName kByName;

}  // namespace

INSTANTIATE_TEST_SUITE_P(Backends, Conformance, testing::ValuesIn(Factories()), kByName);
INSTANTIATE_TEST_SUITE_P(Backends, SeveralWorkers, Those(HasSeveralWorkers), kByName);
INSTANTIATE_TEST_SUITE_P(Backends, EachKind, Those(StandsForItsKind), kByName);
INSTANTIATE_TEST_SUITE_P(Backends, Buckets, Those(HasBuckets), kByName);
INSTANTIATE_TEST_SUITE_P(Backends, CudaTensors, Those(HasCudaTensors), kByName);

}  // namespace gradkv::conformance
