#include "client/python/bindings/bags.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>

#include "client/python/bindings/gil.h"
#include "common/engine/bags.h"

namespace gradkv::python {
namespace {

template <typename T, int kDimensions = 1>
using HostArray =
    nanobind::ndarray<T, nanobind::ndim<kDimensions>, nanobind::c_contig, nanobind::device::cpu>;
using Integers = HostArray<const std::int64_t>;

template <typename T>
std::span<T> SpanOf(const HostArray<T>& array) {
  return {array.data(), array.size()};
}

template <auto kMove>
void MoveRows(const Integers& places, const Integers& edges,
              const std::optional<HostArray<const float>>& weights, bool mean,
              const HostArray<const float, 2>& from, const HostArray<float, 2>& to) {
  const Bags bags{SpanOf(places), SpanOf(edges), weights ? weights->data() : nullptr, mean,
                  to.shape(1)};
  WithoutGil([&] { kMove(bags, from.data(), to.data()); });
}

}  // namespace

void DefineBags(nanobind::module_& module) {
  using nanobind::arg;
  module.def(
      "find_distinct",
      [](const Integers& ids, std::int64_t rows, bool hashed, std::optional<std::int64_t> skipped,
         const HostArray<std::int64_t>& distinct, const HostArray<std::int64_t>& places) {
        std::size_t count = 0;
        WithoutGil([&] {
          count =
              FindDistinct(SpanOf(ids), {rows, hashed, skipped}, SpanOf(distinct), SpanOf(places));
        });
        return count;
      },
      arg(), arg(), arg(), arg().none(), arg().noconvert(), arg().noconvert());
  module.def("pool_bags", MoveRows<PoolBags>, arg(), arg(), arg().none(), arg(), arg(),
             arg().noconvert());
  module.def("unpool_bags", MoveRows<UnpoolBags>, arg(), arg(), arg().none(), arg(), arg(),
             arg().noconvert());
}

}  // namespace gradkv::python
