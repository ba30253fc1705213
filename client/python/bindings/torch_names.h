// PyTorch is reached through its Python objects, so that nothing links to libtorch and one build
// serves every release. These are the attributes that the loops over parameters read.
#pragma once

#include <nanobind/nanobind.h>

namespace gradkv::python {

namespace nb = nanobind;

// Interned once and never released: making a name costs as much as the lookup.
struct TorchNames {
  nb::handle class_ = PyUnicode_InternFromString("__class__");
  nb::handle contiguous = PyUnicode_InternFromString("contiguous");
  nb::handle copy_ = PyUnicode_InternFromString("copy_");
  nb::handle data_ptr = PyUnicode_InternFromString("data_ptr");
  nb::handle detach = PyUnicode_InternFromString("detach");
  nb::handle device = PyUnicode_InternFromString("device");
  nb::handle dtype = PyUnicode_InternFromString("dtype");
  nb::handle grad = PyUnicode_InternFromString("grad");
  nb::handle is_sparse = PyUnicode_InternFromString("is_sparse");
  nb::handle permute = PyUnicode_InternFromString("permute");
  nb::handle requires_grad = PyUnicode_InternFromString("requires_grad");
  nb::handle shape = PyUnicode_InternFromString("shape");
  nb::handle stride = PyUnicode_InternFromString("stride");
  nb::handle version = PyUnicode_InternFromString("_version");
};

inline const TorchNames& Names() {
  static const TorchNames interned;
  return interned;
}

inline bool IsTrue(nb::handle object, nb::handle name) {
  return nb::getattr(object, name).is(Py_True);
}

}  // namespace gradkv::python
