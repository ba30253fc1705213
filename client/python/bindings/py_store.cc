#include "client/python/bindings/py_store.h"

#include <nanobind/stl/string.h>

#include <optional>
#include <utility>

#include "client/checkpoint/manifest.h"
#include "client/python/bindings/gil.h"
#include "common/core/error.h"
#include "common/core/log.h"
#include "common/core/tensor.h"
#include "common/core/text.h"

namespace gradkv::python {
namespace {

Store Create(nb::handle type, const nb::kwargs& arguments) {
  const std::string name = ToText(type, "type");
  StoreOptions options = ToStoreOptions(arguments);
  options.interrupted = SignalCheck();
  options.other_threads = OthersMayCall;
  std::optional<Store> store;
  WithoutGil([&] { store = Store::Create(name, options); });
  return std::move(store.value());  // NOLINT(*-unchecked-optional-access): set, or it has thrown.
}

std::vector<Entry> Entries(const Keys& keys, std::vector<Tensors> values,
                           std::vector<Tensors> outs) {
  values.resize(keys.keys.size());
  outs.resize(keys.keys.size());
  std::vector<Entry> entries;
  entries.reserve(keys.keys.size());
  for (std::size_t i = 0; i < keys.keys.size(); ++i) {
    entries.push_back({keys.keys[i], std::move(values[i]), std::move(outs[i])});
  }
  return entries;
}

nb::object ToPython(const Keys& keys, const std::vector<Tensor>& tensors) {
  if (!keys.is_list) return python::ToPython(tensors.front());
  nb::list arrays;
  for (const Tensor& tensor : tensors) arrays.append(python::ToPython(tensor));
  return arrays;
}

Keys ToOneKey(nb::handle key, std::string_view call) {
  Keys keys = ToKeys(key);
  if (!keys.is_list) return keys;
  throw MakeError(ErrorCode::kInvalidArgument, "{} takes one key, not a list. Call it for each.",
                  call);
}

std::string_view ToView(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

CheckpointScope ToScope(nb::handle only, nb::handle adapter, const nb::dict& values, Loan& loan) {
  CheckpointScope scope{.adapter = ToText(adapter, "adapter")};
  if (!only.is_none()) scope.only = ToKeys(only).keys;
  for (const auto [key, value] : values) {
    const Keys keys = ToKeys(key);
    scope.values[keys.keys.front().name()] = loan.BorrowOuts(keys, value, "the value")[0].front();
  }
  return scope;
}

TensorView BorrowOne(Loan& loan, nb::handle tensor) {
  const Tensors views = loan.Borrow({{"a tensor"}}, tensor, "it").front();
  return views.empty() ? TensorView() : views.front();
}

CallOptions Priority(nb::handle priority) { return {.priority = ToInt(priority, "priority")}; }

}  // namespace

void PyHandle::Wait() {
  WithoutGil([this] { handle_.Wait(); });
  ReturnLoans();
}

bool PyHandle::Done() {
  if (!handle_.Done()) return false;
  ReturnLoans();
  return true;
}

// PyTorch reuses a GPU's memory in the order of the stream, so an ordered call needs no loan.
void PyHandle::Order(nb::handle user, std::optional<std::size_t> entry) {
  Loan loan("wait");
  const TensorView view = BorrowOne(loan, user);
  WithoutGil([&] { handle_.Order(view, entry); });
  if (!entry) ReturnLoans();
}

void PyHandle::ReleaseGradients(nb::handle user) {
  Loan loan("reduce");
  const TensorView view = BorrowOne(loan, user);
  bool released = false;
  WithoutGil([&] { released = handle_.ReleaseGradients(view); });
  if (released) gradients_.reset();
}

void PyHandle::ReturnLoans() {
  loan_.reset();
  gradients_.reset();
}

PyStore::PyStore(nb::handle type, const nb::kwargs& options) : store_(Create(type, options)) {}

nb::list PyStore::Init(nb::handle key, nb::handle value, bool holds_average, bool keeps_value,
                       std::vector<bool> shared, bool is_state) {
  const Keys keys = ToKeys(key);
  Loan loan("init");
  std::vector<Entry> entries = Entries(keys, loan.Borrow(keys, value, "the value"), {});
  const InitOptions options{holds_average, keeps_value, std::move(shared), is_state};
  std::vector<Tensor> tensors;
  WithoutGil([&] { tensors = store_.Init(std::move(entries), options); });
  nb::list arrays;
  for (const Tensor& each : tensors)
    arrays.append(each.owner ? python::ToPython(each) : nb::none());
  return arrays;
}

nb::object PyStore::InitShared(nb::handle key, nb::handle value) {
  const Keys keys = ToKeys(key);
  Loan loan("init");
  std::vector<Entry> entries = Entries(keys, loan.Borrow(keys, value, "the value"), {});
  std::vector<Tensor> tensors;
  WithoutGil([&] { tensors = store_.InitShared(std::move(entries)); });
  return ToPython(keys, tensors);
}

nb::bytes PyStore::Edited(nb::handle key) {
  const Keys keys = ToKeys(key);
  std::vector<bool> edited;
  WithoutGil([&] { edited = store_.Edited(keys.keys); });
  const std::vector<char> flags(edited.begin(), edited.end());
  return nb::bytes(flags.data(), flags.size());
}

void PyStore::Build(nb::handle key, nb::handle shape, nb::handle dtype, nb::handle initializer,
                    bool dealt) {
  const Keys keys = ToOneKey(key, "init with a shape");
  const Shape extents = ToShape(shape);
  const DType element = ToDType(dtype);
  const Initializer first = initializer.is_none() ? Constant{} : ToInitializer(initializer);
  WithoutGil([&] {
    dealt ? store_.InitDealt(keys.keys.front(), extents, element, first)
          : store_.Init(keys.keys.front(), extents, element, first);
  });
}

void PyStore::SetOptimizer(nb::handle optimizer, nb::handle keys, nb::handle reset) {
  const Optimizer rule = ToOptimizer(optimizer);
  // The public classes check their values when they are made, as torch.optim's do.
  OptimizerOptions options{.reset = ToBool(reset, "reset"), .scheduled = true};
  if (!keys.is_none()) options.keys = ToKeys(keys).keys;
  WithoutGil([&] { store_.SetOptimizer(rule, options); });
}

void PyStore::Push(nb::handle key, nb::handle value, nb::handle priority) {
  const Keys keys = ToKeys(key);
  const CallOptions options = Priority(priority);
  Loan loan("push");
  std::vector<Entry> entries = Entries(keys, loan.Borrow(keys, value, "the gradient"), {});
  WithoutGil([&] { store_.Push(std::move(entries), options); });
}

nb::object PyStore::Pull(nb::handle key, nb::handle out, nb::handle priority) {
  const Keys keys = ToKeys(key);
  const CallOptions options = Priority(priority);
  if (out.is_none()) {
    std::vector<Tensor> tensors;
    WithoutGil([&] {
      for (const Key& each : keys.keys) tensors.push_back(store_.Pull(each));
    });
    ReturnFinishedLoans();
    return ToPython(keys, tensors);
  }
  Loan loan("pull");
  std::vector<Entry> entries = Entries(keys, {}, loan.BorrowOuts(keys, out, "out"));
  WithoutGil([&] { store_.Pull(std::move(entries), options); });
  loan.MarkWritten();
  ReturnFinishedLoans();
  return nb::borrow(out);
}

std::shared_ptr<PyHandle> PyStore::PushPull(nb::handle key, nb::handle value, nb::handle out,
                                            nb::handle priority, nb::handle wait) {
  const Keys keys = ToKeys(key);
  const CallOptions options = Priority(priority);
  const bool waits = ToBool(wait, "wait");
  Loan loan("pushpull");
  std::vector<Tensors> values = out.is_none() ? loan.BorrowOuts(keys, value, "the gradient")
                                              : loan.Borrow(keys, value, "the gradient");
  std::vector<Tensors> outs = out.is_none() ? values : loan.BorrowOuts(keys, out, "out");
  std::vector<Entry> entries = Entries(keys, std::move(values), std::move(outs));
  return Exchange(std::move(entries), options, std::move(loan), waits);
}

std::shared_ptr<PyHandle> PyStore::Exchange(std::vector<Entry> entries, CallOptions options,
                                            Loan loan, bool waits,
                                            std::unique_ptr<Loan> gradients) {
  std::shared_ptr<PyHandle> started;
  std::optional<Handle> handle;
  WithoutGil([&] {
    if (waits) return store_.PushPull(std::move(entries), options);
    handle = store_.PushPullAsync(std::move(entries), options);
  });
  if (!options.training_step) loan.MarkWritten();  // An adapter knows which keys were skipped.
  if (handle) {
    started = in_flight_.emplace_back(
        std::make_shared<PyHandle>(*handle, std::move(loan), std::move(gradients)));
  }
  if (waits || in_flight_.size() >= next_sweep_) ReturnFinishedLoans();
  return started;
}

void PyStore::PushRows(nb::handle key, nb::handle ids, nb::handle rows, nb::handle stage) {
  const Stage which_stage = ToStage(stage);
  const Keys keys = ToOneKey(key, "push_rows");
  Loan loan("push_rows");
  const Tensors which = loan.Borrow(keys, ids, "row_ids").front();
  const Tensors values = loan.Borrow(keys, rows, "rows").front();
  WithoutGil([&] { store_.PushRows(keys.keys.front(), which, values, which_stage); });
}

nb::object PyStore::PullRows(nb::handle key, nb::handle ids, nb::handle out) {
  const Keys keys = ToOneKey(key, "pull_rows");
  Loan loan("pull_rows");
  const Tensors which = loan.Borrow(keys, ids, "row_ids").front();
  if (out.is_none() && !which.empty()) {
    std::vector<Tensor> made;
    WithoutGil([&] {
      for (const TensorView& each : which) made.push_back(store_.PullRows(keys.keys.front(), each));
    });
    return ToPython({{}, IsList(ids)}, made);
  }
  const Tensors outs = loan.BorrowOuts(keys, out, "out").front();
  WithoutGil([&] { store_.PullRows(keys.keys.front(), which, outs); });
  loan.MarkWritten();
  return nb::borrow(out);
}

void PyStore::PullTables(nb::handle key, nb::handle ids, nb::handle outs) {
  const Keys keys = ToKeys(key);
  Loan loan("pull_rows");
  std::vector<Tensors> which = loan.Borrow(keys, ids, "row_ids");
  std::vector<Entry> entries = Entries(keys, std::move(which), loan.BorrowOuts(keys, outs, "out"));
  WithoutGil([&] { store_.PullRows(std::move(entries)); });
}

std::shared_ptr<PyHandle> PyStore::TrainingStep(nb::handle key, nb::handle gradients,
                                                nb::handle weights, nb::handle stage,
                                                nb::handle priority, nb::handle wait,
                                                bool stream_ordered) {
  const Keys keys = ToKeys(key);
  const CallOptions options{ToInt(priority, "priority"), true, ToStage(stage), stream_ordered};
  const bool waits = ToBool(wait, "wait");
  Loan loan("step");
  std::vector<Tensors> values;
  std::vector<Tensors> outs;
  if (!gradients.is_none()) values = loan.Borrow(keys, gradients, "the gradient");
  if (!weights.is_none()) outs = loan.BorrowOuts(keys, weights, "the parameter");
  std::vector<Entry> entries = Entries(keys, std::move(values), std::move(outs));
  return Exchange(std::move(entries), options, std::move(loan), waits);
}

std::shared_ptr<PyHandle> PyStore::Reduce(nb::handle key, nb::handle gradients, nb::handle outs,
                                          const std::vector<double>& carries) {
  const Keys keys = ToKeys(key);
  Loan loan("reduce");
  auto given = std::make_unique<Loan>("reduce");
  std::vector<Tensors> values = given->Borrow(keys, gradients, "the gradient");
  std::vector<Entry> entries = Entries(keys, std::move(values), loan.BorrowOuts(keys, outs, "out"));
  for (std::size_t i = 0; i < entries.size(); ++i) entries[i].carry = carries.at(i);
  return Exchange(std::move(entries), {.training_step = true, .stage = Stage::kReduce},
                  std::move(loan), /*waits=*/false, std::move(given));
}

nb::bytes PyStore::AverageNorms(nb::handle key) {
  const Keys keys = ToKeys(key);
  std::vector<Norms> shares;
  WithoutGil([&] { shares = store_.AverageNorms(keys.keys); });
  return nb::bytes(shares.data(), shares.size() * sizeof(Norms));
}

void PyStore::QueueAverageNorms(nb::handle key, nb::handle out) {
  const Keys keys = ToKeys(key);
  Loan loan("norm");
  const TensorView view = BorrowOne(loan, out);
  WithoutGil([&] { store_.QueueAverageNorms(keys.keys, view); });
}

void PyStore::Read(nb::handle key, nb::handle array, nb::handle out) {
  const Keys keys = ToOneKey(key, "read");
  const Array which = ToArray(array);
  Loan loan("read");
  const Tensors outs = loan.BorrowOuts(keys, out, "out").front();
  WithoutGil([&] { store_.Read(keys.keys.front(), which, outs.empty() ? TensorView() : outs[0]); });
}

void PyStore::Write(nb::handle key, nb::handle array, nb::handle value,
                    std::optional<std::uint64_t> steps) {
  const Keys keys = ToOneKey(key, "write");
  const Array which = ToArray(array);
  Loan loan("write");
  const Tensors values = loan.Borrow(keys, value, "the value").front();
  WithoutGil([&] { store_.Write(keys.keys.front(), which, values, steps); });
}

nb::list PyStore::AllGather(nb::handle label, const nb::bytes& data) {
  const std::string call = ToText(label, "label");
  const std::string_view message = ToView(data);
  std::vector<std::string> messages;
  WithoutGil([&] { messages = store_.AllGather(call, message); });
  nb::list gathered;
  for (const std::string& each : messages) gathered.append(nb::bytes(each.data(), each.size()));
  return gathered;
}

nb::object PyStore::Broadcast(nb::handle key, nb::handle value, nb::handle out) {
  const Keys keys = ToKeys(key);
  Loan loan("broadcast");
  std::vector<Tensors> values = loan.Borrow(keys, value, "the value");
  std::vector<Tensors> outs;
  std::vector<Tensor> made;
  if (out.is_none()) {
    for (const Tensors& like : values) {
      // With no value there is nothing to copy the shape from, and the store says so.
      made.push_back(like.empty() ? Tensor() : NewHostTensor(like[0].shape, like[0].dtype));
      outs.emplace_back(made.back());
    }
  } else {
    outs = loan.BorrowOuts(keys, out, "out");
  }
  std::vector<Entry> entries = Entries(keys, std::move(values), std::move(outs));
  WithoutGil([&] { store_.Broadcast(std::move(entries)); });
  loan.MarkWritten();
  return out.is_none() ? ToPython(keys, made) : nb::borrow(out);
}

nb::list PyStore::Progress(nb::handle key) {
  const Keys keys = ToKeys(key);
  std::vector<KeyProgress> progress;
  WithoutGil([&] { progress = store_.Progress(keys.keys); });
  nb::list pairs;
  for (const auto& [steps, written] : progress) {
    nb::list arrays;
    for (int array = 0; array < kNumArrays; ++array) {
      if (written[array]) arrays.append(std::string(kArrayNames[array]));
    }
    pairs.append(nb::make_tuple(steps, arrays));
  }
  return pairs;
}

nb::list PyStore::KeyNames() const {
  nb::list names;
  for (const std::string& name : store_.KeyNames()) names.append(name);
  return names;
}

// Metadata that could not be written comes as its gradkv.Error, so that all ranks hear of it.
void PyStore::Save(nb::handle folder, nb::handle metadata, nb::handle only, nb::handle adapter,
                   const nb::dict& values) {
  const std::string path = ToPath(folder);
  Loan loan("save");
  CheckpointScope scope = ToScope(only, adapter, values, loan);
  std::string text;
  if (nb::isinstance<nb::bytes>(metadata)) {
    text = ToView(nb::borrow<nb::bytes>(metadata));
  } else {
    scope.refusal.emplace(ErrorCode::kInvalidArgument, ToText(metadata.attr("message"), "it"));
  }
  WithoutGil([&] { store_.Save(path, text, scope); });
  ReturnFinishedLoans();
}

nb::bytes PyStore::Load(nb::handle folder, nb::handle only, nb::handle adapter,
                        const nb::dict& values, bool grows_tables) {
  const std::string path = ToPath(folder);
  Loan loan("load");
  CheckpointScope scope = ToScope(only, adapter, values, loan);
  scope.grows_tables = grows_tables;
  std::string metadata;
  WithoutGil([&] { metadata = store_.Load(path, scope); });
  ReturnFinishedLoans();
  return nb::bytes(metadata.data(), metadata.size());
}

std::uint64_t PyStore::StepNumber() {
  std::uint64_t steps = 0;
  WithoutGil([&] { steps = store_.StepNumber(); });
  return steps;
}

void PyStore::Barrier() {
  WithoutGil([this] { store_.Barrier(); });
  ReturnFinishedLoans();
}

nb::object PyStore::Empty(nb::handle shape, nb::handle dtype, nb::handle device) {
  const std::string place = device.is_none() ? "" : ToDeviceName(device);
  const Shape extents = ToShape(shape);
  const DType element = ToDType(dtype);
  Tensor tensor;
  WithoutGil([&] { tensor = store_.Empty(extents, element, place); });
  return python::ToPython(tensor);
}

nb::list PyStore::Memory() const {
  nb::list places;
  for (const MemoryUsage& usage : store_.Memory()) {
    nb::dict place;
    place["place"] = usage.place;
    place["weights"] = usage.weights;
    place["gradients"] = usage.gradients;
    place["optimizer_state"] = usage.optimizer_state;
    place["staging"] = usage.staging;
    place["cached"] = usage.cached;
    place["total"] = usage.total;
    place["peak"] = usage.peak;
    places.append(place);
  }
  return places;
}

std::size_t PyStore::Trim() {
  std::size_t bytes = 0;
  WithoutGil([&] { bytes = store_.Trim(); });
  return bytes;
}

void PyStore::Close() {
  WithoutGil([this] { store_.Close(); });
  if (getpid() == owner_) ReturnFinishedLoans();
}

void PyStore::CloseAndLog(bool haste) noexcept {
  const nb::error_scope raising;  // The collector may run while an exception is on its way.
  try {
    if (haste) WithoutGil([this] { store_.CloseInHaste(); });
    Close();
  } catch (const std::exception& error) {
    Log().error("a push was lost as the store closed: {}", error.what());
    PyErr_Clear();
  }
}

// Releasing a tensor can run Python code, and with it other threads that use the list.
void PyStore::ReturnFinishedLoans() {
  std::vector<std::shared_ptr<PyHandle>> handles = std::exchange(in_flight_, {});
  std::erase_if(handles, [](const auto& handle) { return handle->Done(); });
  in_flight_.insert(in_flight_.end(), handles.begin(), handles.end());
  next_sweep_ = 2 * in_flight_.size();  // So that many calls in flight cost no more each.
}

}  // namespace gradkv::python
