// The Python module of the watcher. _core/watcher.pyi describes it.
#include <c10/util/ScopeExit.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/Exceptions.h>

#include "python/recompute/copies.h"
#include "python/recompute/watcher.h"

namespace dnnl_norm::recompute {
namespace {

namespace py = pybind11;

template <class Call>
c10::IValue value_named(const Call& call, const std::string& name) {
  const auto place = call.op ? call.op->handle.schema().argumentIndexWithName(name) : std::nullopt;
  return place ? call.arguments[*place] : c10::IValue();
}

// The argument `name` of a call: a View for a plain tensor, a list of ints or a bool. Else None.
template <class Call>
py::object argument_named(const Call& call, const std::string& name) {
  const c10::IValue value = value_named(call, name);
  if (value.isTensor() && is_plain(value.toTensor())) return py::cast(View(value.toTensor()));
  if (value.isIntList()) return py::cast(value.toIntVector());
  return value.isBool() ? py::cast(value.toBool()) : py::none();
}

bool differentiates(const Saving& saving, const std::string& name) {
  const c10::IValue value = value_named(saving, name);
  return value.isTensor() && value.toTensor().defined() && value.toTensor().requires_grad();
}

// Calls an outer pack hook, which is trusted only to read the tensor, whatever pointer it asks for.
py::object pack_with(const Saving& saving, const py::function& hook) {
  if (saving.values) saving.values->begin_reading();
  const auto done = c10::make_scope_exit([&] {
    if (saving.values) saving.values->end_reading();
  });
  return hook(saving.tensor);
}

std::vector<int64_t> listed(at::IntArrayRef values) { return values.vec(); }

void define_memory(py::module_& module) {
  py::class_<View>(module, "View", py::module_local())
      .def(py::init<const Tensor&>())
      .def_property_readonly("shape", [](const View& view) { return listed(view.sizes); })
      .def_property_readonly("strides", [](const View& view) { return listed(view.strides); })
      .def_readonly("dtype", &View::dtype)
      .def_readonly("device", &View::device)
      .def_readonly("requires_grad", &View::requires_grad)
      .def_property_readonly("span", &View::span)
      .def("fills", &View::fills)
      .def("blank", &View::blank)
      .def("on", [](const View& view, const Tensor& tensor) { return view.on(tensor.storage()); })
      .def("laid_out", [](const View& view, const Tensor& tensor) {
        const Unwatched unwatched;
        return is_plain(tensor) && View(tensor) == view ? tensor : view.blank().copy_(tensor);
      });

  using torch_private::Version;
  py::class_<Version>(module, "Version", py::module_local())
      .def(py::init<const Tensor&>())
      .def_property_readonly("expected", &Version::expected)
      .def_property_readonly("current", &Version::current)
      .def_property_readonly("has_changed", &Version::has_changed)
      .def("share_with", &Version::share_with);

  py::class_<Values, std::shared_ptr<Values>>(module, "Values", py::module_local())
      .def_property_readonly("size", &Values::size)
      .def_property_readonly("is_current", &Values::is_current)
      .def_property_readonly("was_freed_intact", &Values::was_freed_intact)
      .def_property_readonly("is_reachable", &Values::is_reachable);

  py::class_<Hold>(module, "Hold", py::module_local())
      .def(py::init([](std::shared_ptr<Values> values, bool strong, bool is_private) {
             return std::make_unique<Hold>(std::move(values), Hold::Kind{strong, is_private});
           }),
           py::arg("values").none(false), py::arg("strong"), py::arg("private") = false)
      .def_property_readonly("values", &Hold::values)
      .def("read", &Hold::read)
      .def("set_strong", &Hold::set_strong)
      .def("copy_now", &Hold::copy_now);
}

void define_events(py::module_& module) {
  py::class_<RecordedCall, std::shared_ptr<RecordedCall>>(module, "RecordedCall",
                                                          py::module_local())
      .def("__call__", &RecordedCall::run, py::call_guard<py::gil_scoped_release>());

  py::class_<Offered>(module, "Offered", py::module_local())
      .def_property_readonly("facts", [](const Offered& call) { return call.op->facts; })
      .def_readonly("result", &Offered::result)
      .def_readonly("recorded", &Offered::recorded)
      .def_property_readonly("operands",
                             [](const Offered& call) {
                               std::vector<std::pair<std::shared_ptr<Values>, View>> operands;
                               for (size_t index = 0; index < call.operands.size(); ++index) {
                                 operands.emplace_back(call.operand_values[index],
                                                       call.recorded->gaps()[index].view);
                               }
                               return operands;
                             })
      .def("argument", argument_named<Offered>);

  py::class_<Copies>(module, "Copies", py::module_local())
      .def(py::init<>())
      .def("of", [](Copies& copies, const Offered& call, size_t operand) {
        return copies.of(call.operands.at(operand));
      });

  py::class_<Saving>(module, "Saving", py::module_local())
      .def_property_readonly(
          "facts", [](const Saving& s) { return s.op ? s.op->facts : py::handle(Py_None); })
      .def_readonly("place", &Saving::argument)
      .def_readonly("values", &Saving::values)
      .def("argument", argument_named<Saving>)
      .def("differentiates", differentiates)
      .def("pack_with", pack_with)
      .def("hold",
           [](const Saving& s, bool strong) {
             TORCH_CHECK(s.values, "expected a tensor that is being watched");
             return std::make_unique<Hold>(s.values, Hold::Kind{strong, false},
                                           s.argument ? s.tensor : Tensor());
           })
      // A node's own result would refer back to the node, so autograd keeps an alias of that.
      .def("as_autograd_keeps_it", [](const Saving& s) {
        return s.argument || !s.tensor.grad_fn() ? s.tensor : s.tensor.tensor_data();
      });
}

}  // namespace
}  // namespace dnnl_norm::recompute

PYBIND11_MODULE(watcher, module) {
  namespace py = pybind11;
  using namespace dnnl_norm::recompute;
  define_memory(module);
  define_events(module);
  py::class_<Watcher, std::shared_ptr<Watcher>>(module, "Watcher", py::module_local())
      .def(py::init(&Watcher::start))
      .def("stop", &Watcher::stop)
      .def("saving", &Watcher::saving);
  module.attr("HAS_TRIPWIRES") = dnnl_norm::torch_private::kHasTripwires;
  module.def("is_watching", [] { return Watcher::current() != nullptr; });
  module.def("call_as_ours", [](py::handle function, const py::args& arguments) {
    Watcher* const watcher = Watcher::current();
    return watcher ? watcher->call_as_ours(function, arguments) : function(*arguments);
  });
  module.def("call_unwatched", [](py::handle function, const py::args& arguments) {
    const Unwatched unwatched;
    return function(*arguments);
  });
}
