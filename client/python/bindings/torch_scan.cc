#include "client/python/bindings/torch_scan.h"

#include <cstdint>
#include <vector>

namespace gradkv::python {
namespace {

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
    record.AddIdentity(nb::getattr(tensor, names.requires_grad));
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

nb::list SwapGradients(const nb::list& parameters, const nb::list& gradients) {
  if (parameters.size() != gradients.size()) throw nb::value_error("the lengths differ");
  nb::list old;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const nb::object parameter = parameters[i];
    old.append(nb::getattr(parameter, Names().grad));
    nb::setattr(parameter, Names().grad, nb::object(gradients[i]));
  }
  return old;
}

void DropGradients(nb::handle parameters) {
  for (const nb::handle parameter : parameters) nb::setattr(parameter, Names().grad, nb::none());
}

void DivideInto(const nb::list& outs, const nb::list& tensors, nb::handle divisor) {
  if (outs.size() != tensors.size()) throw nb::value_error("the lengths differ");
  const nb::object divide = nb::module_::import_("torch").attr("div");
  for (std::size_t i = 0; i < outs.size(); ++i) {
    divide(tensors[i], divisor, nb::arg("out") = outs[i]);
  }
}

}  // namespace gradkv::python
