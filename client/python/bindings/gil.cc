#include "client/python/bindings/gil.h"

#include "gradkv/error.h"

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

std::string AskLauncherStore(const std::string& key, const std::string& value) {
  const nb::gil_scoped_acquire gil;
  try {
    const nb::object ask = nb::module_::import_("gradkv._process_group").attr("exchange");
    const nb::bytes held(
        ask(nb::bytes(key.data(), key.size()), nb::bytes(value.data(), value.size())));
    return {held.c_str(), held.size()};
  } catch (nb::python_error& error) {
    error.restore();  // The caller gets it in place of the store's error, as after a signal.
  }
  throw Error(ErrorCode::kCancelled, "a rank lost the launcher's store. See its log.");
}

}  // namespace gradkv::python
