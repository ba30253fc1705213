// From Python's keys, numbers and options to C++'s. A wrong type is a gradkv.Error like any other.
#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <string_view>
#include <vector>

#include "gradkv/store.h"

namespace gradkv::python {

namespace nb = nanobind;

// "a list", "an int": for saying what was passed.
std::string TypeOf(nb::handle object);

// A list or a tuple.
bool IsList(nb::handle object);

// `what` names the argument in the error.
std::string ToText(nb::handle object, std::string_view what);
std::string ToPath(nb::handle folder);
int ToInt(nb::handle object, std::string_view what);
bool ToBool(nb::handle object, std::string_view what);

struct Keys {
  std::vector<Key> keys;
  bool is_list = false;  // Then the other arguments are lists too, and so is the result.
};

Keys ToKeys(nb::handle object);
Shape ToShape(nb::handle object);
DType ToDType(nb::handle object);
std::string ToDeviceName(nb::handle object);  // From a name, a GPU's index or a torch.device.
Optimizer ToOptimizer(nb::handle object);

Initializer ToInitializer(nb::handle object);
Stage ToStage(nb::handle object);
Array ToArray(nb::handle object);

// From the keyword arguments of gradkv.create.
StoreOptions ToStoreOptions(const nb::kwargs& arguments);

}  // namespace gradkv::python
