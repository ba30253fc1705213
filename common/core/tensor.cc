#include "common/core/tensor.h"

#include <spdlog/fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <vector>

#include "common/core/error.h"
#include "common/core/limits.h"

namespace gradkv {
namespace {

struct DTypeInfo {
  std::string_view name;
  std::size_t size;
};

// In the order of DType.
constexpr auto kDTypes = std::to_array<DTypeInfo>(
    {{"float32", 4},        {"float16", 2},         {"bfloat16", 2},    {"float64", 8},
     {"int8", 1},           {"int16", 2},           {"int32", 4},       {"int64", 8},
     {"uint8", 1},          {"uint16", 2},          {"uint32", 4},      {"uint64", 8},
     {"bool", 1},           {"complex64", 8},       {"complex128", 16}, {"complex32", 4},
     {"float8_e4m3fn", 1},  {"float8_e4m3fnuz", 1}, {"float8_e5m2", 1}, {"float8_e5m2fnuz", 1},
     {"float8_e8m0fnu", 1}, {"float4_e2m1fn_x2", 1}});

// Beyond any machine, and far enough below 2^64 that sums of sizes cannot wrap.
constexpr std::size_t kMaxElements = std::size_t{1} << 52;

const DTypeInfo& Info(DType dtype) {
  const auto index = static_cast<std::size_t>(dtype);
  if (index >= kDTypes.size()) {
    throw MakeError(ErrorCode::kInvalidArgument, "{} is not a value of DType.", index);
  }
  return kDTypes[index];
}

}  // namespace

std::size_t DTypeSize(DType dtype) { return Info(dtype).size; }

std::string_view DTypeName(DType dtype) { return Info(dtype).name; }

DType ParseDType(std::string_view name) {
  std::vector<std::string_view> names;
  for (const DTypeInfo& info : kDTypes) {
    if (info.name == name) return static_cast<DType>(names.size());
    names.push_back(info.name);
  }
  throw MakeError(ErrorCode::kInvalidArgument, "{} is not a dtype. Use one of {}.", Quote(name),
                  fmt::join(names, ", "));
}

std::string DeviceName(Device device) {
  return device.kind == Device::Kind::kHost ? "host" : fmt::format("cuda:{}", device.index);
}

std::string Describe(DType dtype, const Shape& shape) {
  return fmt::format("{}[{}]", DTypeName(dtype), fmt::join(shape, ","));
}

void CheckNameLength(std::string_view what, std::string_view name) {
  if (name.size() <= kMaxNameBytes) return;
  throw MakeError(ErrorCode::kResourceExhausted,
                  "the {} that starts {} has {} bytes, and the limit is {}. Shorten it.", what,
                  Quote(name.substr(0, 40)), name.size(), kMaxNameBytes);
}

void CheckShape(DType dtype, const Shape& shape) {
  if (shape.size() > kMaxDimensions) {
    throw MakeError(ErrorCode::kResourceExhausted,
                    "a tensor has {} dimensions, and the limit is {}. Flatten it.", shape.size(),
                    kMaxDimensions);
  }
  TensorView{.dtype = dtype, .shape = shape}.bytes();
}

Tensor NewHostTensor(const Shape& shape, DType dtype) {
  constexpr std::size_t kAlignment = 64;
  Tensor tensor{{.dtype = dtype, .shape = shape}, nullptr};
  tensor.data = std::aligned_alloc(kAlignment, RoundUp(tensor.bytes() + 1, kAlignment));
  if (tensor.data == nullptr) throw SystemError("allocate " + Describe(dtype, shape));
  tensor.owner = {tensor.data, [](void* data) { std::free(data); }};
  return tensor;
}

std::size_t TensorView::size() const {
  std::size_t product = 1;
  bool empty = false;
  for (const std::int64_t extent : shape) {
    empty |= extent == 0;
    if (extent < 0 ||
        __builtin_mul_overflow(product, std::max<std::int64_t>(extent, 1), &product) ||
        product > kMaxElements) {
      throw MakeError(ErrorCode::kInvalidArgument,
                      "{} is not a possible tensor. No extent may be negative, and their product "
                      "may not pass 2^52.",
                      Describe(dtype, shape));
    }
  }
  return empty ? 0 : product;
}

std::size_t TensorView::bytes() const { return size() * DTypeSize(dtype); }

}  // namespace gradkv
