// Follows one optimizer's gradients from `backward` to `step`.
//
// Each parameter has a *slot*, and autograd calls Before and After around each accumulation into
// its `.grad`. After guards the gradient, moves it to shared memory, and may add it to the
// *bucket*, which is handed to Python when full. Nobody can know whether more accumulations will
// follow, so a send is a guess: it is made on the accumulation that was the last one in the round
// before. Survey tells which guesses have gone *stale*. The GIL is the only lock.
#pragma once

#include <nanobind/ndarray.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <vector>

#include "client/python/bindings/torch_names.h"

namespace gradkv::python {

class GradientTracker {
 public:
  using Indices = std::vector<std::size_t>;

  // Rows of Survey's table. kFresh is a gradient that has grown since Restart. Of guarded
  // gradients, kKept is one that `backward` made, and kDropped one of the last pass before
  // TakeStarts that has been removed or zeroed.
  enum Flag : std::uint8_t { kPresent, kFresh, kSent, kStale, kKept, kDropped, kNumFlags };
  using Flags = nb::ndarray<std::int32_t, nb::shape<kNumFlags, -1>, nb::device::cpu>;

  GradientTracker();

  // From now on gradients get the class `guarded`, which turns to `zeroed` when they are zeroed.
  // `check(name, gradient)` is called before accumulating into one of any other class.
  void Guard(nb::object guarded, nb::object zeroed, nb::object check);

  // The next slot. One whose parameter is None never has a gradient.
  void Add(nb::object parameter, nb::object name, bool sparse);

  // Lets the slot be sent. Its key has the dimensions in `order`, or as they are if that is None.
  void Admit(std::size_t index, nb::object order, std::size_t bytes);

  // New gradients are moved into `buffer`, whenever nobody holds the last one any more.
  void Lend(std::size_t index, nb::object buffer);

  // `send(indices, gradients)` takes each bucket, and returns whether it has left. None turns
  // buckets off. With `keeps_last` the bucket of a pass's last gradient stays behind. Unguarded
  // gradients wait for the next accumulation, since later hooks may edit them and leave no trace.
  void SendEarly(nb::object send, std::size_t bucket_bytes, bool keeps_last);

  // `callback()` is called at the first accumulation of each of autograd's graph tasks.
  void OnBackward(nb::object callback) { on_backward_ = std::move(callback); }

  // While paused it neither sends nor calls back. Returns the earlier setting.
  bool Pause(bool paused);

  void Before(std::size_t index, nb::handle incoming);
  void After(std::size_t index, nb::handle parameter);

  // Fills a column for each slot, and returns those whose gradient has the wrong class or layout.
  Indices Survey(const Flags& flags) const;

  // The slots' gradients as their keys take them, or None.
  nb::list Gradients(const Indices& indices) const;

  // The most times that one gradient has begun anew since the last call.
  int TakeStarts();

  // Ends the round, once all ranks know what was sent.
  void Restart();

 private:
  struct Buffer {
    nb::object tensor;
    nb::object storage;  // Kept, since its Python object is one of the users.
    nb::object address;
    nb::object idle_users;
  };

  struct Slot {
    nb::object parameter;
    nb::object name;
    bool sparse = false;
    nb::object order = nb::none();
    std::size_t bytes = 0;
    Buffer buffer = {};

    bool starting = false;  // The accumulation under way is into nothing, or into zeros.
    int starts = 0;
    bool in_last_pass = false;
    bool fresh = false;
    int accumulations = 0;
    int expected_accumulations = 1;

    nb::object sent = {};  // A weak reference, so that zero_grad frees the gradient.
    nb::object sent_version = {};
    bool grown_since_sent = false;
  };

  static nb::object GradientOf(const Slot& slot);
  static nb::object Arrange(const Slot& slot, nb::object gradient);

  bool guards() const { return guarded_.is_valid(); }
  bool IsForeign(nb::handle gradient) const;
  bool IsStale(const Slot& slot, nb::handle gradient) const;
  void Adopt(Slot& slot);
  nb::object Move(const Slot& slot, nb::object gradient) const;
  void NoticeGraphTask();
  bool BucketIsFull() const { return !send_.is_none() && bucket_bytes_ >= full_bucket_bytes_; }
  void SendBucket();

  // From torch._C.
  nb::object plain_, without_subclasses_, count_users_, current_graph_task_;

  nb::object guarded_, zeroed_, check_;
  nb::object send_ = nb::none();
  nb::object on_backward_;
  std::size_t full_bucket_bytes_ = 0;
  bool keeps_last_ = false;
  bool paused_ = false;

  std::deque<Slot> slots_;  // References to them survive Add.
  Indices bucket_;
  std::size_t bucket_bytes_ = 0;
  std::size_t latest_ = 0;
  std::size_t expected_last_ = 0;
  std::int64_t graph_task_ = -1;
};

}  // namespace gradkv::python
