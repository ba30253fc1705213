#include "client/python/bindings/gil.h"

namespace gradkv::python {

namespace nb = nanobind;

// Runs Python's signal handlers, which only the main thread has. If one raises, its exception
// stays set, and the caller gets that in place of the store's error.
std::function<bool()> SignalCheck() {
  const auto main_thread = nb::cast<unsigned long>(  // NOLINT(google-runtime-int): Python's type.
      nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  return [main_thread] {
    if (PyThread_get_thread_ident() != main_thread || Py_IsInitialized() == 0) return false;
    const PyGILState_STATE state = PyGILState_Ensure();
    const bool raised = PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0;
    PyGILState_Release(state);
    return raised;
  };
}

// Python's threads are the only ones that can call the store.
bool OthersMayCall() {
  if (Py_IsInitialized() == 0) return true;
  PyGILState_STATE state{};
  try {
    state = PyGILState_Ensure();
  } catch (...) {  // As in WithoutGil.
    while (true) pause();
  }
  bool may = true;
  try {
    may = nb::module_::import_("gradkv._threads").attr("others_may_call")().is(Py_True);
  } catch (nb::python_error& error) {
    error.restore();  // A signal handler has raised, which SignalCheck will see.
  }
  PyGILState_Release(state);
  return may;
}

}  // namespace gradkv::python
