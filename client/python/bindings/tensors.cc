#include "client/python/bindings/tensors.h"

#include <algorithm>
#include <array>
#include <string>

#include "common/core/error.h"
#include "common/core/tensor.h"

namespace gradkv::python {
namespace {

using Code = nb::dlpack::dtype_code;

struct Element {
  DType dtype;
  Code code;
  std::string_view letters;  // Of the buffer protocol. The size tells apart those that share some.
  std::uint16_t lanes = 1;

  nb::dlpack::dtype ToDLPack() const {
    return {static_cast<std::uint8_t>(code),
            static_cast<std::uint8_t>(8 * DTypeSize(dtype) / lanes), lanes};
  }
};

constexpr auto kElements = std::to_array<Element>({
    {DType::kFloat32, Code::Float, "f"},      {DType::kFloat16, Code::Float, "e"},
    {DType::kBFloat16, Code::Bfloat, ""},     {DType::kFloat64, Code::Float, "d"},
    {DType::kInt8, Code::Int, "b"},           {DType::kInt16, Code::Int, "h"},
    {DType::kInt32, Code::Int, "il"},         {DType::kInt64, Code::Int, "lqn"},
    {DType::kUInt8, Code::UInt, "B"},         {DType::kUInt16, Code::UInt, "H"},
    {DType::kUInt32, Code::UInt, "IL"},       {DType::kUInt64, Code::UInt, "LQN"},
    {DType::kBool, Code::Bool, "?"},          {DType::kComplex64, Code::Complex, "F"},
    {DType::kComplex128, Code::Complex, "D"}, {DType::kComplex32, Code::Complex, ""},
    {DType::kFloat8E4M3Fn, Code{10}, ""},     {DType::kFloat8E4M3Fnuz, Code{11}, ""},
    {DType::kFloat8E5M2, Code{12}, ""},       {DType::kFloat8E5M2Fnuz, Code{13}, ""},
    {DType::kFloat8E8M0Fnu, Code{14}, ""},    {DType::kFloat4E2M1FnX2, Code{17}, "", 2},
});

// The rest of a sentence about an argument. Borrow supplies the start.
Error Unusable(const std::string& problem) { return {ErrorCode::kInvalidArgument, problem}; }

Error NotContiguous() {
  return Unusable("is not contiguous. Use .contiguous() or numpy.ascontiguousarray().");
}

Error NotExported(const nb::python_error& error) {
  const std::string reason = nb::str(error.value()).c_str();
  return Unusable(fmt::format("cannot be shared ({}). Pass a dense tensor in host or GPU memory.",
                              reason.substr(0, reason.find('\n'))));
}

DType FromDLPack(nb::dlpack::dtype dtype) {
  for (const Element& element : kElements) {
    if (dtype == element.ToDLPack()) return element.dtype;
  }
  throw Unusable(fmt::format("has an unknown dtype (DLPack code {}, {} bits). Cast it to float32.",
                             dtype.code, dtype.bits));
}

DType FromFormat(std::string_view format, std::size_t size) {
  std::string_view letter = format;
  if (letter.find_first_of("@=<") == 0) letter.remove_prefix(1);
  if (letter == "Zf") letter = "F";
  if (letter == "Zd") letter = "D";
  for (const Element& element : kElements) {
    if (letter.size() == 1 && element.letters.find(letter) != std::string_view::npos &&
        DTypeSize(element.dtype) == size) {
      return element.dtype;
    }
  }
  throw Unusable(fmt::format(
      "has the element format {}. Cast it to a number type in this machine's byte order.",
      Quote(format)));
}

TensorView FromDLPack(const dlpack::Tensor& tensor, std::uint64_t flags) {
  TensorView view{
      .data = tensor.data == nullptr ? nullptr : Advance(tensor.data, tensor.byte_offset),
      .dtype = FromDLPack(tensor.dtype),
      .shape = Shape(tensor.shape, tensor.shape + tensor.ndim),
      .read_only = (flags & (dlpack::kReadOnly | dlpack::kIsCopy)) != 0};
  if (tensor.device.device_type == dlpack::kCuda) {
    view.device = {Device::Kind::kCuda, tensor.device.device_id};
  } else if (tensor.device.device_type != dlpack::kCpu &&
             tensor.device.device_type != dlpack::kCudaHost) {
    throw Unusable(fmt::format("is on DLPack device type {}. Move it to the CPU or a CUDA GPU.",
                               tensor.device.device_type));
  }
  if (tensor.strides == nullptr || view.size() == 0) return view;
  std::int64_t dense = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; dense *= tensor.shape[axis--]) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != dense) throw NotContiguous();
  }
  return view;
}

TensorView FromDLPack(const dlpack::Managed& managed) {
  if (managed.version.major == dlpack::kMajorVersion)
    return FromDLPack(managed.tensor, managed.flags);
  throw Unusable(fmt::format("speaks DLPack {}, and gradkv speaks {}. Upgrade gradkv.",
                             managed.version.major, dlpack::kMajorVersion));
}

TensorView FromUnversioned(nb::handle capsule) {
  const void* const tensor = PyCapsule_GetPointer(capsule.ptr(), "dltensor");
  if (tensor == nullptr) throw nb::python_error();
  return FromDLPack(*static_cast<const dlpack::Tensor*>(tensor), 0);
}

// None unless PyTorch has been imported.
nb::object TorchTensorType() {
  const nb::handle torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
  return torch.is_valid() ? nb::getattr(torch, "Tensor", nb::none()) : nb::none();
}

bool IsTorchTensor(nb::handle type) {
  const nb::object tensor = TorchTensorType();
  return tensor.is_type() && PyObject_IsSubclass(type.ptr(), tensor.ptr()) == 1;
}

bool ExportsAsTensor(nb::handle type) {
  return nb::getattr(type, "__dlpack__").is(nb::getattr(TorchTensorType(), "__dlpack__"));
}

const Element& ElementOf(DType dtype) {
  return *std::ranges::find(kElements, dtype, &Element::dtype);
}

bool IsTrue(nb::handle tensor, nb::handle method) {
  const nb::object answer = tensor.attr(method)();
  return answer.is(Py_True);
}

// Such a view of PyTorch's has not yet done to its memory what it shows.
bool IsLazy(nb::handle tensor) {
  static const nb::handle is_neg = PyUnicode_InternFromString("is_neg");
  static const nb::handle is_conj = PyUnicode_InternFromString("is_conj");
  return IsTrue(tensor, is_neg) || IsTrue(tensor, is_conj);
}

template <typename Framework>
nb::object Export(const Tensor& tensor) {
  const nb::dlpack::dtype dtype = ElementOf(tensor.dtype).ToDLPack();
  const std::vector<std::size_t> shape(tensor.shape.begin(), tensor.shape.end());
  using Owner = std::shared_ptr<void>;
  const nb::capsule owner(new Owner(tensor.owner),
                          [](void* held) noexcept { delete static_cast<Owner*>(held); });
  const bool cuda = tensor.device.kind == Device::Kind::kCuda;
  return nb::ndarray<Framework>(tensor.data, shape.size(), shape.data(), owner, nullptr, dtype,
                                cuda ? dlpack::kCuda : dlpack::kCpu, tensor.device.index)
      .cast();
}

}  // namespace

void Loan::Release::operator()(dlpack::Managed* managed) const {
  if (managed->deleter != nullptr) managed->deleter(managed);
}

void Loan::Release::operator()(Py_buffer* buffer) const {
  PyBuffer_Release(buffer);
  delete buffer;
}

std::vector<Tensors> Loan::Borrow(const Keys& keys, nb::handle argument, std::string_view role) {
  if (keys.is_list && (!IsList(argument) || nb::len(argument) != keys.keys.size())) {
    throw MakeError(
        ErrorCode::kInvalidArgument,
        "{} has a list of {} keys, but {} is {}. Pass a list of the same length.", call_,
        keys.keys.size(), role,
        IsList(argument) ? fmt::format("a list of {}", nb::len(argument)) : TypeOf(argument));
  }
  std::vector<Tensors> borrowed;
  borrowed.reserve(keys.keys.size());
  for (const Key& key : keys.keys) {
    try {
      borrowed.push_back(keys.is_list ? BorrowAll(argument[borrowed.size()]) : BorrowAll(argument));
    } catch (const Error& error) {
      throw MakeError(error.code(), "{} of {}: {} {}", call_, Quote(key.name()), role,
                      error.what());
    }
  }
  return borrowed;
}

std::vector<Tensors> Loan::BorrowOuts(const Keys& keys, nb::handle argument,
                                      std::string_view role) {
  writes_ = true;
  std::vector<Tensors> borrowed = Borrow(keys, argument, role);
  writes_ = false;
  return borrowed;
}

void Loan::MarkWritten() const {
  if (!written_.empty()) nb::module_::import_("torch._C").attr("_increment_version")(written_);
}

Tensors Loan::BorrowAll(nb::handle object) {
  if (object.is_none()) return {};
  if (!IsList(object)) return BorrowOne(object);
  Tensors tensors;
  for (const nb::handle item : object) tensors.push_back(BorrowOne(item));
  return tensors;
}

TensorView Loan::BorrowOne(nb::handle object) {
  try {
    const dlpack::ExchangeApi* const api = FindExchangeApi(object.type());
    if (last_is_torch_) object = TakeTorch(object);
    if (api != nullptr) return FromExchangeApi(object, *api);
    if (last_is_torch_ && ExportsAsTensor(object.type())) return FromTorch(object);
    if (PyObject_CheckBuffer(object.ptr()) != 0) return FromBuffer(object);
    if (nb::hasattr(object, "__dlpack__")) return FromCapsule(object);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    throw NotExported(error);
  }
  throw Unusable(
      fmt::format("is or holds {}. Pass a tensor, such as NumPy's or PyTorch's.", TypeOf(object)));
}

nb::handle Loan::TakeTorch(nb::handle tensor) {
  if (writes_) written_.append(tensor);
  if (!IsLazy(tensor)) return tensor;
  if (!writes_) return objects_.emplace_back(tensor.attr("resolve_conj")().attr("resolve_neg")());
  throw Unusable(
      "is a lazily conjugated or negated view, which cannot be written. Use "
      ".resolve_conj().resolve_neg().");
}

const dlpack::ExchangeApi* Loan::FindExchangeApi(nb::handle type) {
  if (type.is(last_type_)) return last_api_;
  constexpr const char* kName = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  const dlpack::ExchangeApi* api = nullptr;
  if (PyCapsule_IsValid(capsule.ptr(), kName) != 0) {
    api = static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  }
  while (api != nullptr && api->version.major != dlpack::kMajorVersion) api = api->previous;
  last_type_ = type;
  last_is_torch_ = IsTorchTensor(type);
  return last_api_ = api;
}

TensorView Loan::FromExchangeApi(nb::handle object, const dlpack::ExchangeApi& api) {
  TensorView view;
  // PyTorch's managed tensor sets no flags and only holds the tensor, which we can do without its
  // allocation. No other library promises that.
  if (last_is_torch_ && api.view_from_python != nullptr) {
    dlpack::Tensor tensor;
    if (api.view_from_python(object.ptr(), &tensor) != 0) throw nb::python_error();
    objects_.push_back(nb::borrow(object));
    view = FromDLPack(tensor, 0);
  } else {
    dlpack::Managed* managed = nullptr;
    if (api.from_python(object.ptr(), &managed) != 0) throw nb::python_error();
    view = FromDLPack(*managed_.emplace_back(managed));
  }
  if (view.device.kind == Device::Kind::kCuda &&
      api.current_stream(dlpack::kCuda, view.device.index, &view.stream) != 0) {
    throw nb::python_error();
  }
  return view;
}

// For PyTorch before its exchange table. Its __dlpack__ would not name the current stream.
TensorView Loan::FromTorch(nb::handle tensor) {
  const nb::module_ torch = nb::module_::import_("torch._C");
  const nb::object& capsule = objects_.emplace_back(torch.attr("_to_dlpack")(tensor));
  TensorView view = FromUnversioned(capsule);
  if (view.device.kind == Device::Kind::kCuda) {
    view.stream =
        PyLong_AsVoidPtr(torch.attr("_cuda_getCurrentRawStream")(view.device.index).ptr());
  }
  return view;
}

TensorView Loan::FromBuffer(nb::handle object) {
  auto filled = std::make_unique<Py_buffer>();
  if (PyObject_GetBuffer(object.ptr(), filled.get(), PyBUF_RECORDS_RO) != 0) {
    nb::python_error error;
    if (!error.matches(PyExc_Exception) || !nb::hasattr(object, "__dlpack__"))
      throw std::move(error);
    return FromCapsule(object);  // A GPU's tensors, and bfloat16 ones, go by DLPack alone.
  }
  const Py_buffer& buffer = *buffers_.emplace_back(filled.release());
  if (PyBuffer_IsContiguous(&buffer, 'C') == 0) throw NotContiguous();
  return {.data = buffer.buf,
          .dtype = FromFormat(buffer.format == nullptr ? "B" : buffer.format,
                              static_cast<std::size_t>(buffer.itemsize)),
          .shape = Shape(buffer.shape, buffer.shape + buffer.ndim),
          .read_only = buffer.readonly != 0};
}

// The capsule is kept unconsumed, so that its own destructor lets go of the tensor.
TensorView Loan::FromCapsule(nb::handle object) {
  // The exporter then orders the default stream, which is the view's, after its own.
  nb::dict options;
  if (nb::hasattr(object, "__dlpack_device__") &&
      nb::int_(nb::object(object.attr("__dlpack_device__")()[0])).equal(nb::int_(dlpack::kCuda))) {
    options["stream"] = dlpack::kDefaultStream;
  }
  const nb::object exporter = object.attr("__dlpack__");
  try {
    const nb::tuple version = nb::make_tuple(dlpack::kMajorVersion, 0);
    objects_.push_back(exporter(nb::arg("max_version") = version, **options));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
    objects_.push_back(exporter(**options));
  }
  PyObject* const capsule = objects_.back().ptr();
  if (PyCapsule_IsValid(capsule, "dltensor_versioned") != 0) {
    return FromDLPack(
        *static_cast<const dlpack::Managed*>(PyCapsule_GetPointer(capsule, "dltensor_versioned")));
  }
  return FromUnversioned(capsule);
}

nb::object ToPython(const Tensor& tensor) {
  const bool fits_numpy = !ElementOf(tensor.dtype).letters.empty() && tensor.device == Device();
  return fits_numpy ? Export<nb::numpy>(tensor) : Export<nb::array_api>(tensor);
}

}  // namespace gradkv::python
