#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <string_view>

#include "client/python/bindings/folders.h"
#include "client/python/bindings/gil.h"
#include "client/python/bindings/py_store.h"
#include "client/python/bindings/torch_module.h"
#include "client/runtime/exit_hold.h"
#include "common/core/host_id.h"
#include "common/device/device.h"
#include "common/engine/initializer.h"
#include "common/optim/optimizer.h"
#include "gradkv/backend.h"

namespace gradkv::python {
namespace {

// A message may have been cut in the middle of a character.
nb::object Decode(std::string_view text) {
  return nb::steal(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
}

void TranslateError(const std::exception_ptr& thrown, void* error_type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    if (PyErr_Occurred() != nullptr) return;  // A signal handler's, such as KeyboardInterrupt.
    const nb::handle type(static_cast<PyObject*>(error_type));
    PyErr_SetObject(type.ptr(),
                    type(Decode(ErrorCodeName(error.code())), Decode(error.what())).ptr());
  }
}

// Takes anything, None included, so that the method can say what is wrong with it.
constexpr auto Any(const char* name) { return nb::arg(name).none(); }

void Define(nb::module_& module) {
  nb::set_leak_warnings(false);  // A daemon thread may hold a store to the end.
  nb::object error_type = nb::module_::import_("gradkv._errors").attr("Error");
  nb::register_exception_translator(TranslateError, error_type.release().ptr());

  module.attr("__version__") = GRADKV_VERSION;
  DefineTorch(module);
  DefineFolders(module);
  module.def("check_optimizer", [](nb::handle optimizer) { Validate(ToOptimizer(optimizer)); });
  module.def("check_initializer",
             [](nb::handle made) { Validate(ToInitializer(made), DType::kFloat64); });

  module.def("host_id", HostId);
  module.def("await_services", [](bool haste) {
    WithoutGil([haste, interrupted = SignalCheck()] { AwaitServices(haste, interrupted); });
    if (PyErr_Occurred() != nullptr) throw nb::python_error();
  });

  module.def("hold_emulated", HoldEmulated);
  module.def("count_emulated", [] {
    const EmulatedCounts counts = CountEmulated();
    return nb::make_tuple(counts.collectives, counts.host_waits, counts.bytes_down,
                          counts.bytes_up);
  });

  nb::class_<PyHandle>(module, "Handle")
      .def("wait", &PyHandle::Wait)
      .def("done", &PyHandle::Done)
      .def("order", &PyHandle::Order, nb::arg("user"), nb::arg("entry") = nb::none())
      .def("release_gradients", &PyHandle::ReleaseGradients);

  nb::class_<Elastic>(module, "Elastic")
      .def_prop_ro("leader", &Elastic::leader)
      .def_prop_ro("wants_admission", &Elastic::wants_admission)
      .def_prop_ro("joined_at", &Elastic::joined_at)
      .def_prop_ro("sits_out", &Elastic::sits_out)
      .def("set_sits_out",
           [](Elastic& self, bool on) { WithoutGil([&] { self.set_sits_out(on); }); })
      .def("leave_admission_to_caller", &Elastic::LeaveAdmissionToCaller)
      .def("commit_reduces",
           [](Elastic& self, const std::vector<std::string>& adding_rows) {
             WithoutGil([&] { self.CommitReduces(adding_rows); });
           })
      .def("drop_reduces", [](Elastic& self) { WithoutGil([&] { self.DropReduces(); }); })
      .def("admit", [](Elastic& self) {
        std::vector<int> joiners;
        WithoutGil([&] { joiners = self.Admit(); });
        return joiners;
      });

  nb::class_<PyStore>(module, "Store")
      .def(nb::init<nb::handle, const nb::kwargs&>(), Any("type"), nb::arg("options"))
      .def_prop_ro("rank", [](const PyStore& self) { return self.store().rank(); })
      .def_prop_ro("num_workers", [](const PyStore& self) { return self.store().num_workers(); })
      .def_prop_ro("type", [](const PyStore& self) { return self.store().type(); })
      .def_prop_ro("mode", [](const PyStore& self) { return self.store().mode(); })
      .def_prop_ro("members", [](const PyStore& self) { return self.store().members(); })
      .def_prop_ro("elastic", [](const PyStore& self) { return self.store().elastic(); })
      .def("step_number", &PyStore::StepNumber)
      .def("init", &PyStore::Init, Any("key"), Any("value"), nb::arg("holds_average") = false,
           nb::arg("keeps_value") = true, nb::arg("shared") = std::vector<bool>(),
           nb::arg("is_state") = false)
      .def("init_shared", &PyStore::InitShared, Any("key"), Any("value"))
      .def("edited", &PyStore::Edited, Any("key"))
      .def("set_optimizer", &PyStore::SetOptimizer, Any("optimizer"), Any("keys"), Any("reset"))
      .def("push", &PyStore::Push, Any("key"), Any("value"), Any("priority"))
      .def("pull", &PyStore::Pull, Any("key"), Any("out"), Any("priority"))
      .def("pushpull", &PyStore::PushPull, Any("key"), Any("value"), Any("out"), Any("priority"),
           Any("wait"))
      .def("training_step", &PyStore::TrainingStep, Any("key"), Any("gradients"), Any("weights"),
           Any("stage"), Any("priority"), Any("wait"), nb::arg("stream_ordered") = false)
      .def("reduce", &PyStore::Reduce, Any("key"), Any("gradients"), Any("outs"),
           nb::arg("carries"))
      .def("build", &PyStore::Build, Any("key"), Any("shape"), Any("dtype"), Any("initializer"),
           nb::arg("dealt") = false)
      .def("push_rows", &PyStore::PushRows, Any("key"), Any("row_ids"), Any("rows"),
           nb::arg("stage") = "whole")
      .def("pull_rows", &PyStore::PullRows, Any("key"), Any("row_ids"), Any("out"))
      .def("pull_tables", &PyStore::PullTables, Any("key"), Any("row_ids"), Any("outs"))
      .def("average_norms", &PyStore::AverageNorms, Any("key"))
      .def("queue_average_norms", &PyStore::QueueAverageNorms, Any("key"), Any("out"))
      .def("read", &PyStore::Read, Any("key"), Any("array"), Any("out"))
      .def("write", &PyStore::Write, Any("key"), Any("array"), Any("value"), Any("steps"))
      .def("all_gather", &PyStore::AllGather, Any("label"), nb::arg("data"))
      .def("broadcast", &PyStore::Broadcast, Any("key"), Any("value"), Any("out"))
      .def("progress", &PyStore::Progress, Any("key"))
      .def("save", &PyStore::Save, Any("folder"), nb::arg("metadata"), Any("only") = nb::none(),
           nb::arg("adapter") = "", nb::arg("values") = nb::dict())
      .def("keys", &PyStore::KeyNames)
      .def("load", &PyStore::Load, Any("folder"), Any("only") = nb::none(), nb::arg("adapter") = "",
           nb::arg("values") = nb::dict(), nb::arg("grows_tables") = false)
      .def("barrier", &PyStore::Barrier)
      .def("empty", &PyStore::Empty, Any("shape"), Any("dtype"), Any("device"))
      .def("memory", &PyStore::Memory)
      .def("memory_report", [](const PyStore& self) { return self.store().MemoryReport(); })
      .def("trim", &PyStore::Trim)
      .def("reset_peak", &PyStore::ResetPeak)
      .def("close", &PyStore::Close)
      .def("close_and_log", &PyStore::CloseAndLog);
}

}  // namespace
}  // namespace gradkv::python

NB_MODULE(_core, module) { gradkv::python::Define(module); }  // NOLINT: nanobind's expansion.
