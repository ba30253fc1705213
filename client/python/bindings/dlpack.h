// The parts of DLPack 1's binary interface that nanobind does not declare.
#pragma once

#include <nanobind/ndarray.h>

#include <cstdint>

namespace gradkv::python::dlpack {

using Tensor = nanobind::dlpack::dltensor;

inline constexpr std::uint32_t kMajorVersion = 1;
inline constexpr std::uint64_t kReadOnly = 1;
inline constexpr std::uint64_t kIsCopy = 2;

inline constexpr int kCpu = 1;
inline constexpr int kCuda = 2;
inline constexpr int kCudaHost = 3;

inline constexpr int kDefaultStream = 1;  // CUDA's legacy default stream, to `__dlpack__`.

struct Version {
  std::uint32_t major;
  std::uint32_t minor;
};

// In a capsule named "dltensor_versioned". One named "dltensor" starts with a bare Tensor.
struct Managed {
  Version version;
  void* context;
  void (*deleter)(Managed*);
  std::uint64_t flags;
  Tensor tensor;
};

// In a capsule named "dlpack_exchange_api", on a tensor's type. It spares a Python call a tensor.
struct ExchangeApi {
  Version version;
  const ExchangeApi* previous;
  void* allocate;
  int (*from_python)(void* object, Managed** out);
  void* to_python;
  int (*view_from_python)(void* object, Tensor* out);  // May be null.
  int (*current_stream)(int device_type, std::int32_t device_id, void** out);
};

}  // namespace gradkv::python::dlpack
