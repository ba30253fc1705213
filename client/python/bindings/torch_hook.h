// What autograd calls after it has added to a parameter's `.grad`. It counts the gradient into its
// bucket, and calls Python only when there may be a bucket to send. The GIL is the only lock.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstddef>
#include <cstdint>

namespace gradkv::python {

namespace nb = nanobind;

class GradientHook {
 public:
  // The table has a column for each parameter. gradkv/torch/_sync/buckets.py explains the rows.
  enum Row : std::uint8_t { kOwned, kBucket, kArrival, kFresh, kNumRows };
  using Table = nb::ndarray<std::int64_t, nb::shape<kNumRows, -1>, nb::device::cpu>;
  using Counts = nb::ndarray<std::int64_t, nb::ndim<1>, nb::device::cpu>;

  // `on_task()` is called at the first gradient of each of autograd's graph tasks.
  // `on_progress(index)` is called when a bucket is full, or when one is begun before those in
  // front of it were sent. `streams` gets the stream of each gradient.
  GradientHook(nb::object on_task, nb::object on_progress, nb::set streams);

  // `missing` counts down each bucket's gradients. A getter gives the current stream, or is None.
  void Watch(Table table, Counts missing, nb::list stream_getters);

  void AfterAccumulation(std::size_t index, nb::handle parameter);

  bool paused = false;  // Then a gradient is only marked as fresh.
  std::int64_t buckets_sent = 0;

 private:
  nb::object on_task_, on_progress_, current_task_;
  nb::set streams_;
  Table table_;
  Counts missing_;
  nb::list stream_getters_;
  std::int64_t task_ = -1;
  std::int64_t arrivals_ = 0;
  std::int64_t last_bucket_ = -1;
};

}  // namespace gradkv::python
