// What each step does to every module and parameter. Results hold addresses and no references.
#pragma once

#include "client/python/bindings/torch_names.h"

namespace gradkv::python {

// Changes when a list or mapping in `containers` holds other objects, or when a tensor gets other
// memory, layout, dtype, device or requires_grad. The caller keeps the old objects alive, or new
// ones could take their addresses.
nb::bytes Fingerprint(const nb::list& containers, const nb::list& tensors);

// Three int64 for each tensor, which change with every edit that autograd can see.
nb::bytes Stamps(const nb::list& tensors);

// Sets each parameter's `.grad`, and returns the old ones.
nb::list SwapGradients(const nb::list& parameters, const nb::list& gradients);

void DropGradients(nb::handle parameters);

// One pass over memory, where PyTorch's foreach calls would take two.
void DivideInto(const nb::list& outs, const nb::list& tensors, nb::handle divisor);

}  // namespace gradkv::python
