// Built into a fat binary that the driver loads. __grid_constant__ lets a thread index the table
// where it lies, in constant memory, instead of copying it.
#include "common/kernels/cuda/body.h"

namespace gradkv::gpu {

template <typename Table>
__device__ __forceinline__ void RunBlock(const Table& launch) {
  if (launch.cancelled != nullptr && *launch.cancelled != 0) return;
  const unsigned task = FindTask(launch, blockIdx.x);
  RunTile(launch.tasks[task], blockIdx.x - launch.first_block[task], threadIdx.x);
}

extern "C" __global__ void __launch_bounds__(kBlockThreads)
    gradkv_update(const __grid_constant__ UpdateLaunch launch) {
  RunBlock(launch);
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
