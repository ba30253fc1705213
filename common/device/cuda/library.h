#pragma once

#include <dlfcn.h>

#include <string_view>

#include "common/core/error.h"

// Declares a member that has the type and the name of a function in NVIDIA's headers, and finds
// it in `library`. The name is expanded first: cuda.h turns cuMemAlloc into cuMemAlloc_v2.
#define GRADKV_SYMBOL(function) GRADKV_EXPANDED_SYMBOL(function)
// NOLINTBEGIN(*-macro-parentheses): it is a declaration.
#define GRADKV_EXPANDED_SYMBOL(function) \
  decltype(&::function) function = library.Find<decltype(&::function)>(#function)
// NOLINTEND(*-macro-parentheses)

namespace gradkv::cuda {

// A library that was opened at run time, and stays open.
struct Library {
  void* handle;
  std::string_view name;

  template <typename Function>
  Function Find(const char* symbol) const {
    if (void* const address = dlsym(handle, symbol)) return reinterpret_cast<Function>(address);
    throw MakeError(ErrorCode::kUnavailable, "{} is too old: it has no {}. Upgrade it.", name,
                    symbol);
  }
};

}  // namespace gradkv::cuda
