#include "client/python/bindings/torch_scan.h"

#include <dlfcn.h>
#include <link.h>

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "client/python/bindings/tensors.h"
#include "common/core/hash.h"
#include "common/device/launcher.h"

namespace gradkv::python {
namespace {

// Interned once and never released: making a name costs as much as the lookup.
struct TorchNames {
  nb::handle data_ptr = PyUnicode_InternFromString("data_ptr");
  nb::handle device = PyUnicode_InternFromString("device");
  nb::handle dtype = PyUnicode_InternFromString("dtype");
  nb::handle shape = PyUnicode_InternFromString("shape");
  nb::handle stride = PyUnicode_InternFromString("stride");
  nb::handle version = PyUnicode_InternFromString("_version");
};

const TorchNames& Names() {
  static const TorchNames interned;
  return interned;
}

// PyTorch keeps these GPUs open to the end, and the driver may be gone before a destructor ran.
Gpu& GpuWithKernels(int index) {
  static auto& gpus = *new std::map<int, std::shared_ptr<Gpu>>;
  std::shared_ptr<Gpu>& gpu = gpus[index];
  if (!gpu) gpu = OpenCuda()->Open(index);
  gpu->LoadKernels();
  return *gpu;
}

class Record {
 public:
  void Add(std::int64_t word) { words_.push_back(word); }
  void AddNumber(nb::handle number) { Add(nb::cast<std::int64_t>(number)); }
  void AddIdentity(nb::handle object) { Add(reinterpret_cast<std::intptr_t>(object.ptr())); }

  void AddNumbers(const nb::tuple& numbers) {
    Add(static_cast<std::int64_t>(numbers.size()));
    for (const nb::handle number : numbers) AddNumber(number);
  }

  void AddIdentities(const nb::list& objects) {
    Add(static_cast<std::int64_t>(objects.size()));
    for (const nb::handle object : objects) AddIdentity(object);
  }

  nb::bytes Bytes() const { return nb::bytes(words_.data(), words_.size() * sizeof(words_[0])); }

 private:
  std::vector<std::int64_t> words_;
};

nb::list Contents(nb::handle container) {
  if (nb::isinstance<nb::list>(container)) return nb::borrow<nb::list>(container);
  PyObject* const values = PyMapping_Values(container.ptr());
  if (values == nullptr) throw nb::python_error();
  return nb::steal<nb::list>(values);
}

}  // namespace

nb::bytes Fingerprint(const nb::list& containers, const nb::list& tensors) {
  const TorchNames& names = Names();
  Record record;
  for (const nb::handle container : containers) record.AddIdentities(Contents(container));
  for (const nb::handle tensor : tensors) {
    record.AddNumber(tensor.attr(names.data_ptr)());
    record.AddNumbers(nb::borrow<nb::tuple>(nb::getattr(tensor, names.shape)));
    record.AddNumbers(nb::borrow<nb::tuple>(tensor.attr(names.stride)()));
    record.AddIdentity(nb::getattr(tensor, names.dtype));
    record.Add(nb::hash(nb::getattr(tensor, names.device)));
  }
  return record.Bytes();
}

nb::bytes Stamps(const nb::list& tensors) {
  Record record;
  for (const nb::handle tensor : tensors) {
    record.AddIdentity(tensor);
    record.AddNumber(nb::getattr(tensor, Names().version));
    record.AddNumber(tensor.attr(Names().data_ptr)());
  }
  return record.Bytes();
}

void Digest(const nb::list& tensors, nb::handle out) {
  Loan loan("digest");
  const Keys label{{"tensors"}};
  const TensorView totals = loan.Borrow(label, out, "out").front().front();
  const Tensors views = loan.Borrow(label, tensors, "a tensor").front();
  if (views.size() != totals.size()) throw nb::value_error("the lengths differ");
  auto* total = static_cast<std::uint64_t*>(totals.data);
  if (totals.device.kind == Device::Kind::kHost) {
    for (const TensorView& view : views) *total++ += HashBytes(view.data, view.bytes());
    return;
  }
  const std::unique_ptr<Stream> stream =
      GpuWithKernels(totals.device.index).CallerStream(totals.stream);
  Launcher launcher;
  launcher.Target(*stream);
  for (const TensorView& view : views) launcher.AddDigest(total++, view.data, view.bytes());
  launcher.Flush();
}

nb::list TensorLibraries() {
  struct Loaded {
    std::uint64_t count = 0;
    std::vector<std::string> paths;
  };
  static Loaded known;
  Loaded now;
  const auto visit = [](dl_phdr_info* library, std::size_t /*size*/, void* state) {
    auto& loaded = *static_cast<Loaded*>(state);
    loaded.count = library->dlpi_adds;
    loaded.paths.emplace_back(library->dlpi_name);
    return loaded.count == known.count ? 1 : 0;
  };
  if (dl_iterate_phdr(visit, &now) == 0) {
    std::erase_if(now.paths, [](const std::string& path) {
      void* const library = path.empty() ? nullptr : dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
      if (library == nullptr) return true;
      const bool unwraps = dlsym(library, "THPVariableClass") != nullptr;  // Or what it links has.
      dlclose(library);
      return !unwraps;
    });
    known = std::move(now);
  }
  nb::list paths;
  for (const std::string& path : known.paths) paths.append(nb::bytes(path.data(), path.size()));
  return paths;
}

}  // namespace gradkv::python
