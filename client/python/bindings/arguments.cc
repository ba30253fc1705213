#include "client/python/bindings/arguments.h"

#include <spdlog/fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <type_traits>

#include "client/python/bindings/gil.h"
#include "common/core/bytes.h"
#include "common/core/error.h"
#include "common/core/server_list.h"
#include "common/core/text.h"
#include "common/optim/optimizer.h"

namespace gradkv::python {
namespace {

Error WrongType(nb::handle object, std::string_view what, std::string_view wanted) {
  PyErr_Clear();
  return MakeError(ErrorCode::kInvalidArgument, "{} is {}. Pass {}.", what, TypeOf(object), wanted);
}

// Null for anything else, True and False included. NumPy's integers count.
nb::object AsInteger(nb::handle object) {
  if (PyBool_Check(object.ptr()) || PyIndex_Check(object.ptr()) == 0) return {};
  nb::object integer = nb::steal(PyNumber_Index(object.ptr()));
  if (!integer.is_valid()) PyErr_Clear();
  return integer;
}

template <typename T>
T ToInteger(nb::handle object, std::string_view what) {
  const nb::object integer = AsInteger(object);
  if (!integer.is_valid()) throw WrongType(object, what, "an int");
  T value = 0;
  if (nb::try_cast(integer, value)) return value;
  throw MakeError(ErrorCode::kInvalidArgument, "{} is out of range. Pass an int from {} to {}.",
                  what, std::numeric_limits<T>::min(), std::numeric_limits<T>::max());
}

// A tensor of one element counts, as a learning rate may be one.
double ToDouble(nb::handle object, std::string_view what) {
  const double value = PyFloat_AsDouble(object.ptr());
  if (PyErr_Occurred() != nullptr) throw WrongType(object, what, "a number");
  return value;
}

bool IsSequence(nb::handle object) {
  if (nb::isinstance<nb::str>(object) || nb::isinstance<nb::bytes>(object) ||
      nb::isinstance<nb::bytearray>(object) || PySequence_Check(object.ptr()) == 0) {
    return false;
  }
  if (PySequence_Size(object.ptr()) >= 0) return true;
  PyErr_Clear();  // An array of no dimensions has no length.
  return false;
}

Key ToKey(nb::handle object) {
  if (nb::isinstance<nb::str>(object)) return ToText(object, "a key");
  if (!AsInteger(object).is_valid()) throw WrongType(object, "a key", "a str or an int");
  return ToInteger<std::int64_t>(object, "a key");
}

std::vector<std::string> ToServers(nb::handle object) {
  if (nb::isinstance<nb::str>(object)) return SplitServers(ToText(object, "servers"));
  if (!IsSequence(object)) throw WrongType(object, "servers", "a list of str");
  std::vector<std::string> texts;
  for (const nb::handle item : object) texts.push_back(ToText(item, "one of servers"));
  return texts;
}

void ReadCompression(nb::handle object, StoreOptions& options) {
  if (nb::isinstance<nb::str>(object)) {
    options.compression = ToText(object, "compression");
    return;
  }
  if (!nb::isinstance<nb::dict>(object)) {
    throw WrongType(object, "compression", R"(a str, or a dict such as {"type": "2bit"})");
  }
  for (const auto [key, value] : nb::borrow<nb::dict>(object)) {
    const std::string name = ToText(key, "a key of compression");
    if (name == "type") {
      options.compression = ToText(value, "compression's type");
    } else if (name == "threshold") {
      options.compression_threshold = ToDouble(value, "compression's threshold");
    } else {
      throw MakeError(ErrorCode::kInvalidArgument,
                      R"(compression has {}. It takes "type" and "threshold".)", Quote(name));
    }
  }
  if (options.compression.empty()) {
    throw Error(ErrorCode::kInvalidArgument,
                R"(compression has no "type". Use "fp16", "bf16" or "2bit".)");
  }
}

std::vector<std::string> ToDeviceNames(nb::handle object) {
  if (nb::isinstance<nb::str>(object)) return SplitList(ToText(object, "devices"));
  if (!IsSequence(object)) throw WrongType(object, "devices", R"(a list, such as ["cuda:0"])");
  std::vector<std::string> names;
  for (const nb::handle item : object) names.push_back(ToDeviceName(item));
  if (names.empty()) {
    throw Error(ErrorCode::kInvalidArgument, "devices is empty. Name a GPU, or leave it out.");
  }
  return names;
}

nb::object Field(nb::handle optimizer, std::string_view name) {
  if (name != "beta1" && name != "beta2") return optimizer.attr(std::string(name).c_str());
  const nb::object betas = optimizer.attr("betas");
  if (!IsList(betas) || nb::len(betas) != 2) throw WrongType(betas, "betas", "a pair of numbers");
  return betas[name == "beta1" ? 0 : 1];
}

template <typename Rule>
void ReadFields(nb::handle object, Rule& rule) {
  ForEachField(rule, [&]<typename T>(std::string_view name, T& field) {
    const nb::object value = Field(object, name);
    if constexpr (std::is_same_v<T, bool>) {
      field = ToBool(value, name);
    } else if constexpr (std::is_enum_v<T>) {
      const std::string text = nb::str(value).c_str();  // A torch.dtype will do.
      field = ParseStateDType(text.starts_with("torch.") ? text.substr(6) : text, name);
    } else if (!name.starts_with("clip_") || !value.is_none()) {
      field = ToDouble(value, name);
    }
  });
}

template <typename Enum>
Enum ToEnum(nb::handle object, std::string_view what,
            std::initializer_list<std::string_view> names) {
  const std::string name = ToText(object, what);
  const auto* const found = std::ranges::find(names, name);
  if (found != names.end()) return static_cast<Enum>(found - names.begin());
  throw MakeError(ErrorCode::kInvalidArgument, "{} is {}. Pass one of {}.", what, Quote(name),
                  fmt::join(names, ", "));
}

}  // namespace

std::string TypeOf(nb::handle object) {
  if (object.is_none()) return "None";
  const std::string name = nb::str(object.type().attr("__name__")).c_str();
  const bool vowel = std::string_view("aeiouAEIOU").find(name.front()) != std::string_view::npos;
  return fmt::format("{} {}", vowel ? "an" : "a", name);
}

bool IsList(nb::handle object) {
  return nb::isinstance<nb::list>(object) || nb::isinstance<nb::tuple>(object);
}

std::string ToText(nb::handle object, std::string_view what) {
  if (!nb::isinstance<nb::str>(object)) throw WrongType(object, what, "a str");
  Py_ssize_t size = 0;
  const char* const text = PyUnicode_AsUTF8AndSize(object.ptr(), &size);
  if (text == nullptr) {
    PyErr_Clear();
    throw MakeError(ErrorCode::kInvalidArgument,
                    "{} holds a lone surrogate, which UTF-8 cannot write. Python makes one of each "
                    "undecodable byte in a file name or argument. Remove it.",
                    what);
  }
  return {text, static_cast<std::size_t>(size)};
}

std::string ToPath(nb::handle folder) {
  PyObject* bytes = nullptr;
  if (PyUnicode_FSConverter(folder.ptr(), static_cast<void*>(&bytes)) != 0) {
    const auto path = nb::steal<nb::bytes>(bytes);
    return {path.c_str(), path.size()};
  }
  const nb::python_error error;
  throw MakeError(ErrorCode::kInvalidArgument, "the folder is no path ({}). Pass a str or a Path.",
                  Printable(nb::repr(error.value()).c_str()));
}

int ToInt(nb::handle object, std::string_view what) { return ToInteger<int>(object, what); }

bool ToBool(nb::handle object, std::string_view what) {
  const int truth = PyNumber_Check(object.ptr()) != 0 ? PyObject_IsTrue(object.ptr()) : -1;
  if (truth < 0) throw WrongType(object, what, "True or False");
  return truth != 0;
}

Keys ToKeys(nb::handle object) {
  if (!IsSequence(object)) return {{ToKey(object)}, false};
  Keys keys{{}, true};
  if (IsList(object)) keys.keys.reserve(nb::len(object));
  for (const nb::handle item : object) keys.keys.push_back(ToKey(item));
  return keys;
}

Shape ToShape(nb::handle object) {
  if (!IsSequence(object)) return {ToInteger<std::int64_t>(object, "shape")};
  Shape shape;
  for (const nb::handle item : object) {
    shape.push_back(ToInteger<std::int64_t>(item, "an extent of shape"));
  }
  return shape;
}

DType ToDType(nb::handle object) {
  // np.float32 is a class; np.dtype("float32") and torch.float32 print their names.
  const nb::object named = object.is_type() ? object.attr("__name__") : nb::str(object);
  const std::string name = ToText(named, "dtype");
  constexpr std::string_view kTorch = "torch.";
  return ParseDType(name.starts_with(kTorch) ? name.substr(kTorch.size()) : name);
}

std::string ToDeviceName(nb::handle object) {
  if (AsInteger(object).is_valid()) return fmt::format("cuda:{}", ToInt(object, "a device"));
  const std::string name = ToText(nb::str(object), "a device");
  return name == "cpu" ? "host" : name;
}

Optimizer ToOptimizer(nb::handle object) {
  const nb::object rule = nb::getattr(object, "_rule", nb::none());
  if (object.is_type() || rule.is_none()) {
    throw WrongType(object, "the optimizer",
                    "one of gradkv's, such as gradkv.SGD(lr=0.1). One of torch.optim's goes to "
                    "gradkv.torch.DistributedOptimizer");
  }
  std::optional<Optimizer> optimizer = RuleNamed(ToText(rule, "_rule"));
  if (!optimizer) throw WrongType(object, "the optimizer", "one of gradkv's own");
  std::visit([object](auto& fields) { ReadFields(object, fields); }, *optimizer);
  return *optimizer;
}

Initializer ToInitializer(nb::handle object) {
  const nb::object kind = nb::getattr(object, "_initializer", nb::none());
  if (object.is_type() || kind.is_none()) {
    throw WrongType(object, "the initializer", "one of gradkv's, such as gradkv.Normal(0.1)");
  }
  const auto number = [&](const char* name) { return ToDouble(object.attr(name), name); };
  const std::string name = ToText(kind, "_initializer");
  if (name == "Constant") return Constant{number("value")};
  const auto seed = ToInteger<std::uint64_t>(object.attr("seed"), "seed");
  if (name == "Uniform") return Uniform{number("scale"), seed};
  return Normal{number("std"), number("mean"), seed};
}

Stage ToStage(nb::handle object) {
  return ToEnum<Stage>(object, "stage", {"whole", "reduce", "apply_held", "apply_agreed"});
}

Array ToArray(nb::handle object) {
  return ToEnum<Array>(object, "array",
                       {"value", "squares", "momentum", "extra", "master", "average"});
}

StoreOptions ToStoreOptions(const nb::kwargs& arguments) {
  StoreOptions options;
  for (const auto [key, value] : arguments) {
    const std::string name = ToText(key, "an option");
    if (name == "timeout") options.timeout = std::chrono::duration<double>(ToDouble(value, name));
    if (name == "mode") options.mode = ToText(value, name);
    if (value.is_none()) continue;
    if (name == "rank") options.rank = ToInt(value, name);
    if (name == "world_size") options.world_size = ToInt(value, name);
    if (name == "process_group") options.process_group = ToBool(value, name);
    if (name == "job") options.job = ToText(value, name);
    if (name == "name") options.name = ToText(value, name);
    if (name == "devices") options.devices = ToDeviceNames(value);
    if (name == "servers") options.servers = ToServers(value);
    if (name == "staleness") options.staleness = ToInt(value, name);
    if (name == "min_workers") options.min_workers = ToInt(value, name);
    if (name == "host_sum") options.host_sum = ToBool(value, name);
    if (name == "colocate") options.colocate = ToBool(value, name);
    if (name == "master") options.master = ToText(value, name);
    if (name == "launcher_store" && ToBool(value, name)) options.launcher_store = AskLauncherStore;
    if (name == "compression") ReadCompression(value, options);
    if (name == "memory_limit")
      options.memory_limit = ParseBytes(ToText(nb::str(value), name), name);
  }
  return options;
}

}  // namespace gradkv::python
