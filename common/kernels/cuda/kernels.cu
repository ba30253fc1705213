// Built into a fat binary that the driver loads. __grid_constant__ lets a thread index the table
// where it lies, in constant memory, instead of copying it.
#include "common/kernels/cuda/narrow_body.h"

namespace gradkv::gpu {

template <bool kNarrow = false, typename Table>
__device__ __forceinline__ void RunBlock(const Table& launch) {
  if (launch.cancelled != nullptr && *launch.cancelled != 0) return;
  const unsigned task = FindTask(launch, blockIdx.x);
  const unsigned tile = blockIdx.x - launch.first_block[task];
  if constexpr (kNarrow) {
    RunNarrowTile(launch.tasks[task], tile, threadIdx.x);
  } else {
    RunTile(launch.tasks[task], tile, threadIdx.x);
  }
}

extern "C" __global__ void __launch_bounds__(kBlockThreads)
    gradkv_update(const __grid_constant__ UpdateLaunch launch) {
  RunBlock(launch);
}

extern "C" __global__ void __launch_bounds__(kBlockThreads)
    gradkv_narrow_update(const __grid_constant__ UpdateLaunch launch) {
  RunBlock</*kNarrow=*/true>(launch);
}

extern "C" __global__ void __launch_bounds__(kBlockThreads)
    gradkv_move(const __grid_constant__ MoveLaunch launch) {
  RunBlock(launch);
}

extern "C" __global__ void __launch_bounds__(kBlockThreads)
    gradkv_short_move(const __grid_constant__ ShortMoveLaunch launch) {
  RunBlock(launch);
}

}  // namespace gradkv::gpu
