#include "client/python/bindings/torch_tracker.h"

#include <nanobind/stl/vector.h>

#include <algorithm>
#include <utility>

namespace gradkv::python {
namespace {

// Python's `with`, for a context that only sets a flag.
class With {
 public:
  explicit With(nb::handle type) : context_(type()) { context_.attr("__enter__")(); }
  With(const With&) = delete;
  With& operator=(const With&) = delete;

  ~With() {
    const nb::error_scope raising;
    Py_XDECREF(PyObject_CallMethod(context_.ptr(), "__exit__", "OOO", Py_None, Py_None, Py_None));
  }

 private:
  nb::object context_;
};

bool SameLayout(nb::handle a, nb::handle b) {
  const TorchNames& names = Names();
  const auto same = [&](nb::handle name) {
    return nb::getattr(a, name).equal(nb::getattr(b, name));
  };
  return same(names.dtype) && same(names.device) && same(names.shape) &&
         a.attr(names.stride)().equal(b.attr(names.stride)());
}

}  // namespace

GradientTracker::GradientTracker() {
  const nb::module_ torch = nb::module_::import_("torch");
  const nb::object internals = torch.attr("_C");
  plain_ = torch.attr("Tensor");
  without_subclasses_ = internals.attr("DisableTorchFunctionSubclass");
  count_users_ = internals.attr("_storage_Use_Count");
  current_graph_task_ = internals.attr("_current_graph_task_id");
}

void GradientTracker::Guard(nb::object guarded, nb::object zeroed, nb::object check) {
  guarded_ = std::move(guarded);
  zeroed_ = std::move(zeroed);
  check_ = std::move(check);
}

void GradientTracker::Add(nb::object parameter, nb::object name, bool sparse) {
  slots_.push_back({.parameter = std::move(parameter), .name = std::move(name), .sparse = sparse});
  if (guards()) Adopt(slots_.back());
}

void GradientTracker::Admit(std::size_t index, nb::object order, std::size_t bytes) {
  Slot& slot = slots_.at(index);
  slot.order = std::move(order);
  slot.bytes = bytes;
}

void GradientTracker::Lend(std::size_t index, nb::object buffer) {
  Buffer& lent = slots_.at(index).buffer;
  lent.tensor = std::move(buffer);
  lent.storage = lent.tensor.attr("untyped_storage")();
  lent.address = lent.storage.attr("_cdata");
  lent.idle_users = count_users_(lent.address);
}

void GradientTracker::SendEarly(nb::object send, std::size_t bucket_bytes, bool keeps_last) {
  send_ = std::move(send);
  full_bucket_bytes_ = bucket_bytes;
  keeps_last_ = keeps_last;
}

bool GradientTracker::Pause(bool paused) { return std::exchange(paused_, paused); }

// Without the check, a second pass would pass a replaced gradient off as its own.
void GradientTracker::Before(std::size_t index, nb::handle /*incoming*/) {
  Slot& slot = slots_.at(index);
  const nb::object gradient = GradientOf(slot);
  slot.starting = !gradient.type().is(guarded_);
  if (IsForeign(gradient)) check_(slot.name, gradient);
}

void GradientTracker::After(std::size_t index, nb::handle /*parameter*/) {
  Slot& slot = slots_.at(index);
  if (guards()) Adopt(slot);
  if (!guards() && !paused_ && BucketIsFull()) SendBucket();
  slot.starts += static_cast<int>(std::exchange(slot.starting, false));
  slot.fresh = slot.grown_since_sent = true;
  if (paused_) return;

  NoticeGraphTask();
  latest_ = index;
  const bool looks_final = ++slot.accumulations == slot.expected_accumulations;
  if (!looks_final || slot.bytes == 0 || send_.is_none()) return;
  bucket_.push_back(index);
  bucket_bytes_ += slot.bytes;
  const bool stays = keeps_last_ && index == expected_last_;
  if (guards() && BucketIsFull() && !stays) SendBucket();
}

GradientTracker::Indices GradientTracker::Survey(const Flags& flags) const {
  if (flags.shape(1) != slots_.size()) throw nb::value_error("the table has another width");
  const With unguarded(without_subclasses_);
  Indices suspects;
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    const Slot& slot = slots_[i];
    const nb::object gradient = GradientOf(slot);
    const bool present = !gradient.is_none();
    flags(kPresent, i) = static_cast<int>(present);
    flags(kFresh, i) = static_cast<int>(present && slot.fresh);
    flags(kSent, i) = static_cast<int>(slot.sent.is_valid());
    flags(kStale, i) = static_cast<int>(slot.sent.is_valid() && IsStale(slot, gradient));
    const bool kept = guards() && gradient.type().is(guarded_);
    flags(kKept, i) = static_cast<int>(kept);
    flags(kDropped, i) = static_cast<int>(slot.in_last_pass && !kept);
    if (IsForeign(gradient) || (present && IsTrue(gradient, Names().is_sparse) != slot.sparse)) {
      suspects.push_back(i);
    }
  }
  return suspects;
}

nb::list GradientTracker::Gradients(const Indices& indices) const {
  const With unguarded(without_subclasses_);
  nb::list gradients;
  for (const std::size_t index : indices) {
    const Slot& slot = slots_.at(index);
    gradients.append(Arrange(slot, GradientOf(slot)));
  }
  return gradients;
}

int GradientTracker::TakeStarts() {
  int most = 0;
  for (const Slot& slot : slots_) most = std::max(most, slot.starts);
  for (Slot& slot : slots_) slot.in_last_pass = std::exchange(slot.starts, 0) == most && most > 0;
  return most;
}

void GradientTracker::Restart() {
  for (Slot& slot : slots_) {
    if (slot.accumulations > 0) slot.expected_accumulations = std::exchange(slot.accumulations, 0);
    slot.fresh = false;
    slot.sent.reset();
  }
  bucket_.clear();
  bucket_bytes_ = 0;
  expected_last_ = latest_;
}

nb::object GradientTracker::GradientOf(const Slot& slot) {
  return slot.parameter.is_none() ? nb::none() : nb::getattr(slot.parameter, Names().grad);
}

nb::object GradientTracker::Arrange(const Slot& slot, nb::object gradient) {
  if (gradient.is_none() || slot.sparse) return gradient;
  if (!slot.order.is_none()) gradient = gradient.attr(Names().permute)(slot.order);
  return gradient.attr(Names().contiguous)();
}

bool GradientTracker::IsForeign(nb::handle gradient) const {
  const nb::handle type = gradient.type();
  return guards() && !gradient.is_none() && !type.is(guarded_) && !type.is(zeroed_);
}

// Zeroing through `.data` leaves the version alone, and shows in the class.
bool GradientTracker::IsStale(const Slot& slot, nb::handle gradient) const {
  return slot.grown_since_sent || gradient.is_none() || !gradient.is(slot.sent()) ||
         gradient.type().is(zeroed_) ||
         !nb::getattr(gradient, Names().version).equal(slot.sent_version);
}

void GradientTracker::Adopt(Slot& slot) {
  nb::object gradient = GradientOf(slot);
  if (gradient.type().is(plain_)) {
    gradient = Move(slot, std::move(gradient));
  } else if (!gradient.type().is(zeroed_)) {
    return;
  }
  nb::setattr(gradient, Names().class_, guarded_);
}

nb::object GradientTracker::Move(const Slot& slot, nb::object gradient) const {
  const TorchNames& names = Names();
  const Buffer& buffer = slot.buffer;
  if (!buffer.tensor.is_valid() || IsTrue(gradient, names.requires_grad) ||
      IsTrue(gradient, names.is_sparse) || !SameLayout(gradient, buffer.tensor) ||
      !count_users_(buffer.address).equal(buffer.idle_users)) {
    return gradient;
  }
  nb::object moved = buffer.tensor.attr(names.detach)();
  moved.attr(names.copy_)(gradient);
  nb::setattr(slot.parameter, names.grad, moved);
  return moved;
}

void GradientTracker::NoticeGraphTask() {
  if (!on_backward_.is_valid()) return;
  const auto task = nb::cast<std::int64_t>(current_graph_task_());
  if (std::exchange(graph_task_, task) != task) on_backward_();
}

void GradientTracker::SendBucket() {
  const Indices bucket = std::exchange(bucket_, {});
  bucket_bytes_ = 0;
  const With unguarded(without_subclasses_);
  Indices indices;
  nb::list gradients;
  for (const std::size_t index : bucket) {
    Slot& slot = slots_[index];
    const nb::object gradient = GradientOf(slot);  // It may have waited since an earlier pass.
    if (gradient.is_none() || IsTrue(gradient, Names().is_sparse)) continue;
    slot.sent = nb::weakref(gradient);
    slot.sent_version = nb::getattr(gradient, Names().version);
    slot.grown_since_sent = false;
    indices.push_back(index);
    gradients.append(Arrange(slot, gradient));
  }
  if (indices.empty() || send_(indices, gradients).is(Py_True)) return;
  for (const std::size_t index : indices) slots_[index].sent.reset();
}

}  // namespace gradkv::python
