#pragma once

// The part of NCCL's binary interface that gradkv uses, so that a build needs no nccl.h. The tests'
// NCCL is compiled against the real header, and is called through this one.
#include <climits>
#include <cstddef>

struct CUstream_st;

// NOLINTBEGIN(readability-identifier-naming, *-avoid-c-arrays, performance-enum-size): NCCL's own.
using ncclComm_t = struct ncclComm*;

struct ncclUniqueId {
  char internal[128];
};

enum ncclResult_t : int { ncclSuccess = 0, ncclRemoteError = 6, ncclInProgress = 7 };
enum ncclRedOp_t : int { ncclSum = 0 };
enum ncclDataType_t : int {
  ncclUint8 = 1,
  ncclUint32 = 3,
  ncclUint64 = 5,
  ncclFloat32 = 7,
  ncclFloat64 = 8,
};

// As in release 2.17. Later ones read `size` bytes, and take their defaults for the rest.
struct ncclConfig_t {
  static constexpr int kUnset = INT_MIN;

  std::size_t size = sizeof(ncclConfig_t);
  unsigned magic = 0xcafebeef;
  unsigned version = 21700;
  int blocking = kUnset;
  int cluster_size = kUnset;
  int min_blocks = kUnset;
  int max_blocks = kUnset;
  const char* network = nullptr;
};

// Only their types are used.
ncclResult_t ncclGetVersion(int* version);
const char* ncclGetErrorString(ncclResult_t result);
const char* ncclGetLastError(ncclComm_t comm);
ncclResult_t ncclGetUniqueId(ncclUniqueId* id);
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config);
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state);
ncclResult_t ncclCommFinalize(ncclComm_t comm);
ncclResult_t ncclCommDestroy(ncclComm_t comm);
ncclResult_t ncclCommAbort(ncclComm_t comm);
ncclResult_t ncclGroupStart();
ncclResult_t ncclGroupEnd();
ncclResult_t ncclReduceScatter(const void* in, void* out, std::size_t out_count,
                               ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                               CUstream_st* stream);
ncclResult_t ncclAllGather(const void* in, void* out, std::size_t in_count, ncclDataType_t type,
                           ncclComm_t comm, CUstream_st* stream);
ncclResult_t ncclAllReduce(const void* in, void* out, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, CUstream_st* stream);
// NOLINTEND(readability-identifier-naming, *-avoid-c-arrays, performance-enum-size)
