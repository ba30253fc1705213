#pragma once

#include <nanobind/nanobind.h>

namespace gradkv::python {

// Adds gradkv.torch's loops over parameters. PyTorch is not imported until they are used.
void DefineTorch(nanobind::module_& module);

}  // namespace gradkv::python
