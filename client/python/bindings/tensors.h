// Tensors across the border, by DLPack or the buffer protocol, with no copy either way.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <string_view>
#include <vector>

#include "client/python/bindings/arguments.h"
#include "client/python/bindings/dlpack.h"
#include "gradkv/store.h"

namespace gradkv::python {

// Keeps the memory of one call's tensors alive. Use it and destroy it with the GIL held.
class Loan {
 public:
  explicit Loan(std::string_view call) : call_(call) {}

  // One list of tensors for each key. None stands for no tensor.
  std::vector<Tensors> Borrow(const Keys& keys, nb::handle argument, std::string_view role);
  std::vector<Tensors> BorrowOuts(const Keys& keys, nb::handle argument, std::string_view role);

  // Raises the versions of PyTorch's outs, so that autograd refuses a graph that had saved them.
  void MarkWritten() const;

 private:
  struct Release {
    void operator()(dlpack::Managed* managed) const;
    void operator()(Py_buffer* buffer) const;
  };

  Tensors BorrowAll(nb::handle object);
  TensorView BorrowOne(nb::handle object);
  nb::handle TakeTorch(nb::handle tensor);
  TensorView FromExchangeApi(nb::handle object, const dlpack::ExchangeApi& api);
  TensorView FromTorch(nb::handle tensor);
  TensorView FromBuffer(nb::handle object);
  TensorView FromCapsule(nb::handle object);
  const dlpack::ExchangeApi* FindExchangeApi(nb::handle type);

  std::string_view call_;
  nb::handle last_type_;
  const dlpack::ExchangeApi* last_api_ = nullptr;
  bool last_is_torch_ = false;
  bool writes_ = false;
  nb::list written_;
  std::vector<std::unique_ptr<dlpack::Managed, Release>> managed_;
  std::vector<std::unique_ptr<Py_buffer, Release>> buffers_;
  std::vector<nb::object> objects_;  // Capsules, and PyTorch's tensors.
};

// A NumPy array, or where NumPy cannot hold it, an object that speaks DLPack.
nb::object ToPython(const Tensor& tensor);

}  // namespace gradkv::python
