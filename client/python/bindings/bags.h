#pragma once

#include <nanobind/nanobind.h>

namespace gradkv::python {

// common/engine/bags.h, for contiguous tensors on the host whose shapes the caller has checked.
void DefineBags(nanobind::module_& module);

}  // namespace gradkv::python
