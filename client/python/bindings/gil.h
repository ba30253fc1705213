// Letting go of the GIL for a call of the store, and what that call asks Python meanwhile.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <exception>
#include <functional>
#include <string>

namespace gradkv::python {

// Takes the GIL back outside any destructor. At exit Python ends a daemon thread that asks for
// it by unwinding that thread's stack, which from a destructor would abort the process.
template <typename Work>
void WithoutGil(const Work& work) {
  std::exception_ptr error;
  PyThreadState* const state = PyEval_SaveThread();
  try {
    work();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  try {
    PyEval_RestoreThread(state);
  } catch (...) {  // Python is gone, so this thread's objects must not be released.
    while (true) pause();
  }
  if (error) std::rethrow_exception(error);
}

// For StoreOptions' `interrupted`, `other_threads` and `launcher_store`.
std::function<bool()> SignalCheck();
bool OthersMayCall();
std::string AskLauncherStore(const std::string& key, const std::string& value);

}  // namespace gradkv::python
