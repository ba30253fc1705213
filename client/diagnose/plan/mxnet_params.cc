// An MXNet .params file has no index. Each array's description is followed by its values, and the
// names come last, so the reader hops from one array to the next.
#include <array>

#include "client/diagnose/plan/model_file.h"
#include "common/core/error.h"

namespace gradkv::diagnose {
namespace {

// An array's first word. Before there were versions, it was the number of dimensions.
constexpr std::uint32_t kVersion1 = 0xF993FAC8;
constexpr std::uint32_t kVersion2 = 0xF993FAC9;  // Adds sparse arrays.
constexpr std::uint32_t kVersion3 = 0xF993FACA;  // No dimensions make a scalar, as in NumPy.

constexpr std::int64_t kMostDimensions = 32;
constexpr std::size_t kMostNameBytes = 4096;
constexpr std::size_t kContextBytes = 8;  // The device that the array was on.

struct Extent {
  std::int64_t dimensions;  // -1 if unknown.
  std::size_t elements;
  std::size_t row;  // The elements under one index of the first dimension.
  std::vector<std::uint64_t> shape;
};

template <typename Integer>
Extent ReadDimensions(ModelFile& file, std::int64_t dimensions) {
  if (dimensions < -1 || dimensions > kMostDimensions) {
    throw file.Damaged("an array has an unknown version, or too many dimensions");
  }
  std::vector<std::uint64_t> shape;
  for (std::int64_t i = 0; i < dimensions; ++i) shape.push_back(file.ReadLittleEndian<Integer>());
  const std::size_t elements = file.CountElements(shape);
  return {dimensions, elements, elements == 0 || shape.empty() ? 0 : elements / shape.front(),
          shape};
}

Extent ReadShape(ModelFile& file) {
  return ReadDimensions<std::uint64_t>(file, file.ReadLittleEndian<std::int32_t>());
}

DType ReadDType(ModelFile& file) {
  using enum DType;
  constexpr std::array kByCode = {kFloat32, kFloat64, kFloat16, kUInt8,  kInt32,  kInt8,    kInt64,
                                  kBool,    kInt16,   kUInt16,  kUInt32, kUInt64, kBFloat16};
  const auto code = file.ReadLittleEndian<std::uint32_t>();
  if (code >= kByCode.size()) throw file.Damaged(fmt::format("an array has the dtype {}", code));
  return kByCode[code];
}

ModelTensor ReadArray(ModelFile& file) {
  const auto version = file.ReadLittleEndian<std::uint32_t>();
  const bool has_storage = version == kVersion2 || version == kVersion3;
  // Dense is 0, row_sparse 1 and CSR 2, which is also how many index arrays each has.
  const std::uint32_t indexes = has_storage ? file.ReadLittleEndian<std::uint32_t>() : 0;
  if (indexes > 2) throw file.Damaged(fmt::format("an array has the storage type {}", indexes));
  // MXNet can write the shape of the stored values before it has computed them. Its own reader
  // goes by the last index instead, which has an entry for each stored row, or in CSR each value.
  if (indexes > 0) ReadShape(file);
  const Extent extent = has_storage || version == kVersion1
                            ? ReadShape(file)
                            : ReadDimensions<std::uint32_t>(file, version);
  const bool placeholder = extent.dimensions < (version == kVersion3 ? 0 : 1);
  if (placeholder) return {"", 0, DType::kFloat32};

  file.Skip(kContextBytes);
  const DType dtype = ReadDType(file);
  std::size_t stored = extent.elements;
  std::size_t index_bytes = 0;
  for (std::uint32_t i = 0; i < indexes; ++i) {
    const std::size_t width = DTypeSize(ReadDType(file));
    const std::size_t entries = ReadShape(file).elements;
    index_bytes += entries * width;
    stored =
        file.CountElements(std::array<std::uint64_t, 2>{entries, indexes == 1 ? extent.row : 1});
  }
  file.Skip((stored * DTypeSize(dtype)) + index_bytes);
  return {"", extent.elements, dtype, indexes > 0, extent.shape};
}

}  // namespace

std::vector<ModelTensor> ReadMxnetParams(ModelFile& file) {
  file.Skip(2 * sizeof(std::uint64_t));  // The magic number, and a reserved word.
  const auto count = file.ReadLittleEndian<std::uint64_t>();
  file.CheckTensorCount(count);
  std::vector<ModelTensor> tensors;
  for (std::size_t i = 0; i < count; ++i) tensors.push_back(ReadArray(file));

  const auto names = file.ReadLittleEndian<std::uint64_t>();
  if (names != 0 && names != count) {
    throw file.Damaged(fmt::format("it has {} names for {} arrays", names, count));
  }
  for (std::size_t i = 0; i < count; ++i) {
    const std::size_t length = names == 0 ? 0 : file.ReadLittleEndian<std::uint64_t>();
    if (length > kMostNameBytes) throw file.Damaged(fmt::format("a name has {} bytes", length));
    tensors[i].name = names == 0 ? std::to_string(i) : file.Read(length);
  }
  return tensors;
}

}  // namespace gradkv::diagnose
