#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>

#include "gradkv/small_vector.h"

namespace gradkv {

// Optimizers take the first three. Those from kBool on can only be broadcast.
enum class DType : std::uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kBool,
  kComplex64,
  kComplex128,
  kComplex32,
  kFloat8E4M3Fn,
  kFloat8E4M3Fnuz,
  kFloat8E5M2,
  kFloat8E5M2Fnuz,
  kFloat8E8M0Fnu,
  kFloat4E2M1FnX2,  // Two values in a byte.
};

std::size_t DTypeSize(DType dtype);
std::string_view DTypeName(DType dtype);  // NumPy's spelling: "float32", "bfloat16", "uint8".
DType ParseDType(std::string_view name);

template <typename T>
  requires std::is_same_v<T, float> || std::is_same_v<T, double> || std::is_integral_v<T>
constexpr DType DTypeOf() {
  using enum DType;
  if constexpr (std::is_same_v<T, bool>) return kBool;
  if constexpr (std::is_floating_point_v<T>) return sizeof(T) == 4 ? kFloat32 : kFloat64;
  if constexpr (sizeof(T) == 1) return std::is_signed_v<T> ? kInt8 : kUInt8;
  if constexpr (sizeof(T) == 2) return std::is_signed_v<T> ? kInt16 : kUInt16;
  if constexpr (sizeof(T) == 4) return std::is_signed_v<T> ? kInt32 : kUInt32;
  return std::is_signed_v<T> ? kInt64 : kUInt64;
}

using Shape = SmallVector<std::int64_t, 4>;

// Where memory lives.
struct Device {
  enum class Kind : std::uint8_t { kHost, kCuda };

  Kind kind = Kind::kHost;
  int index = 0;

  bool operator==(const Device&) const = default;
};

std::string DeviceName(Device device);  // "host" or "cuda:0".

// A dense, row-major tensor in memory that somebody else owns.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Shape shape;
  Device device = {};
  bool read_only = false;

  // On a GPU: the cudaStream_t that last used it. A call is ordered after what is queued there.
  void* stream = nullptr;

  // Both throw kInvalidArgument for a negative extent or a size that overflows.
  std::size_t size() const;
  std::size_t bytes() const;
};

// Views host memory. A pointer to const gives a view that is refused as an output.
template <typename T>
TensorView View(T* data, const Shape& shape) {
  using Element = std::remove_const_t<T>;
  return {.data = const_cast<Element*>(data),
          .dtype = DTypeOf<Element>(),
          .shape = shape,
          .read_only = std::is_const_v<T>};
}

// Views a vector, array or span as a tensor of one dimension.
template <typename Container>
TensorView View(Container& values) {
  return View(values.data(), {static_cast<std::int64_t>(values.size())});
}

// A view that shares ownership of its memory, and may outlive the store that made it.
struct Tensor : TensorView {
  std::shared_ptr<void> owner;
};

}  // namespace gradkv
