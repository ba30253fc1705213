// What gradkv.torch needs to keep its own parts beside a checkpoint.
#pragma once

#include <nanobind/nanobind.h>

namespace gradkv::python {

void DefineFolders(nanobind::module_& module);

}  // namespace gradkv::python
