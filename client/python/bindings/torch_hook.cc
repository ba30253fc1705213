#include "client/python/bindings/torch_hook.h"

#include <utility>

namespace gradkv::python {

GradientHook::GradientHook(nb::object on_task, nb::object on_progress, nb::set streams)
    : on_task_(std::move(on_task)),
      on_progress_(std::move(on_progress)),
      current_task_(nb::module_::import_("torch").attr("_C").attr("_current_graph_task_id")),
      streams_(std::move(streams)) {}

void GradientHook::Watch(Table table, Counts missing, nb::list stream_getters) {
  table_ = std::move(table);
  missing_ = std::move(missing);
  stream_getters_ = std::move(stream_getters);
}

void GradientHook::AfterAccumulation(std::size_t index, nb::handle /*parameter*/) {
  if (!table_.is_valid() || index >= table_.shape(1) || table_(kOwned, index) == 0) return;
  table_(kFresh, index) = 1;
  if (paused) return;

  const auto task = nb::cast<std::int64_t>(current_task_());
  if (std::exchange(task_, task) != task) on_task_();
  if (const nb::object getter = stream_getters_[index]; !getter.is_none()) streams_.add(getter());
  if (table_(kArrival, index) != 0) return;
  table_(kArrival, index) = ++arrivals_;

  const std::int64_t bucket = table_(kBucket, index);
  if (bucket < buckets_sent) return;
  const bool out_of_turn = std::exchange(last_bucket_, bucket) != bucket && bucket > buckets_sent;
  if (--missing_(bucket) == 0 || out_of_turn) on_progress_(index);
}

}  // namespace gradkv::python
