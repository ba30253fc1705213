// What each step does to every module and parameter. PyTorch is reached through its Python objects,
// so that nothing links to libtorch and one build serves every release.
#pragma once

#include <nanobind/nanobind.h>

namespace gradkv::python {

namespace nb = nanobind;

// Changes when a list or mapping in `containers` holds other objects, or when a tensor gets other
// memory, layout, dtype or device. The caller keeps the old objects alive, or new
// ones could take their addresses.
nb::bytes Fingerprint(const nb::list& containers, const nb::list& tensors);

// Three int64 for each tensor, which change with every edit that autograd can see.
nb::bytes Stamps(const nb::list& tensors);

// Adds a digest of each contiguous tensor's bytes to `out`, which has one int64 for each and is on
// their device. On a GPU the work is only queued, on the current stream.
void Digest(const nb::list& tensors, nb::handle out);

// The loaded libraries that can unwrap a PyTorch tensor in C++, PyTorch's own among them. It looks
// again only after one has been loaded.
nb::list TensorLibraries();

}  // namespace gradkv::python
