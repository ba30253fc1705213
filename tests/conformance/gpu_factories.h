// The factories whose workers have GPUs, and the CUDA program around their stores.
#pragma once

#include <cstddef>
#include <string>

#include "factory.h"

namespace gradkv::conformance {

// Both name themselves, as in "device_emu_3x2": three workers with two devices each.
Factory OnEmulated(const std::string& type, int workers, int devices, bool processes = false);

// Its ranks are processes, so that the suite's own never starts the driver and can still fork.
Factory OnCuda(const std::string& type, int workers, int devices, bool share_one_gpu = false);

// From SetUp. Skips the test, with the reason, on a machine with too few.
// GRADKV_REQUIRE_GPU=1 fails it instead.
void NeedCudaGpus(int count);

bool UsesRealGpus(const Factory& factory);  // And not the fake driver's.

// The handles of the two streams that every GPU has: the legacy one, and this thread's.
inline constexpr std::size_t kDefaultStreams[] = {0, 2};

// Queues a copy on the stream that `to` names, behind enough work to keep it waiting.
void CopyLate(const TensorView& to, const TensorView& from);

void AwaitStreamOf(const TensorView& tensor);

}  // namespace gradkv::conformance
