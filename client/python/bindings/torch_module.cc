#include "client/python/bindings/torch_module.h"

#include <nanobind/stl/vector.h>

#include "client/python/bindings/torch_scan.h"
#include "client/python/bindings/torch_tracker.h"

namespace gradkv::python {

void DefineTorch(nb::module_& module) {
  module.def("fingerprint", Fingerprint);
  module.def("stamps", Stamps);
  module.def("swap_gradients", SwapGradients);
  module.def("drop_gradients", DropGradients);
  module.def("divide_into", DivideInto);

  using Tracker = GradientTracker;
  nb::class_<Tracker>(module, "GradientTracker")
      .def(nb::init<>())
      .def("guard", &Tracker::Guard)
      .def("add", &Tracker::Add, nb::arg("parameter").none(), nb::arg("name"), nb::arg("sparse"))
      .def("admit", &Tracker::Admit, nb::arg("index"), nb::arg("order").none(), nb::arg("size"))
      .def("lend", &Tracker::Lend)
      .def("send_early", &Tracker::SendEarly, nb::arg("send").none(), nb::arg("bucket_bytes"),
           nb::arg("keeps_last"))
      .def("on_backward", &Tracker::OnBackward)
      .def("pause", &Tracker::Pause)
      .def("before", &Tracker::Before, nb::arg("index"), nb::arg("incoming").none())
      .def("after", &Tracker::After)
      .def("survey", &Tracker::Survey, nb::arg("flags").noconvert())
      .def("gradients", &Tracker::Gradients)
      .def("take_starts", &Tracker::TakeStarts)
      .def("restart", &Tracker::Restart);
}

}  // namespace gradkv::python
