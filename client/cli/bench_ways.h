// What gradkv bench times: a round through a store, and the floors that it is set beside.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "common/device/device.h"
#include "gradkv/store.h"

namespace gradkv::cli {

struct Workload {
  std::size_t parameters = 0;  // Of float32.
  Optimizer optimizer;
  int workers = 0;

  std::size_t key_size() const;  // The last key may be smaller.
  std::size_t keys() const;
  std::size_t state_arrays() const;
};

// One worker's or GPU's copy of the model. Each tensor holds all the keys, end to end.
struct Replica {
  Tensor gradient;
  Tensor weights;
  std::shared_ptr<Gpu> gpu = nullptr;
};

// In private memory, for each worker. A round only writes the weights, so ways can share them.
std::vector<Replica> MakeOrdinaryReplicas(const Workload& work);

class Way {
 public:
  virtual ~Way() = default;

  // Returns once every worker has its weights.
  virtual void Round() = 0;

  // Runs a last round, and throws kInternal if any weight is then wrong.
  virtual void Check() {}

  virtual const std::vector<Replica>& replicas() const = 0;
};

// Each worker is a thread with a store of its own. With no `replicas`, they come from Store::Empty.
// Under "device" one worker drives all the GPUs that `options` names.
std::unique_ptr<Way> MakeStoreWay(const Workload& work, const std::string& backend,
                                  StoreOptions options, std::vector<Replica> replicas = {});

// A loop with the workers' threads that reads each gradient, rewrites the weights and the state,
// and computes next to nothing.
std::unique_ptr<Way> MakeHostFloor(const Workload& work, std::vector<Replica> replicas);

// Each GPU copies its gradient over its weights, which is the least that a round does there.
std::unique_ptr<Way> MakeGpuFloor(std::vector<Replica> replicas);

}  // namespace gradkv::cli
