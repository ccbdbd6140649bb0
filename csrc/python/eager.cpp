// A short cut from Python to the norms' operators. On a small tensor, going through torch.ops
// costs more than the kernel does.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include "ops/norm/batch_norm.h"
#include "ops/norm/group_norm.h"
#include "python/modules.h"

namespace {

using dnnl_norm::OptionalTensor, dnnl_norm::Tensor;
namespace torch_private = dnnl_norm::torch_private;

// No mode, transform, tracer or saved-tensor hook is active.
bool is_plain_eager() {
  return torch_private::is_plain_eager() && !torch_private::SavedTensorHooks::program_has_any();
}

bool read_tensor(PyObject* object, OptionalTensor& tensor) {
  if (object == Py_None) return true;
  if (!THPVariable_CheckExact(object)) return false;
  tensor = THPVariable_Unpack(object);
  return tensor->layout() == at::kStrided && !tensor->is_nested() &&
         !torch_private::has_tangent(*tensor);
}

bool read_float(PyObject* object, double& value) {
  if (!PyFloat_CheckExact(object)) return false;
  value = PyFloat_AS_DOUBLE(object);
  return true;
}

bool read_name(PyObject* object, std::optional<std::string_view>& name) {
  if (object == Py_None) return true;
  if (!PyUnicode_CheckExact(object) || !PyUnicode_IS_ASCII(object)) return false;
  name.emplace(static_cast<const char*>(PyUnicode_DATA(object)), PyUnicode_GET_LENGTH(object));
  return true;
}

// `verdicts` is the dict in _core/library.py. A device that it lacks has yet to be checked.
bool is_served(const Tensor& input, PyObject* verdicts) {
  if (!input.is_cpu() && !input.is_cuda()) return false;
  const pybind11::int_ index(input.is_cpu() ? -1 : input.get_device());
  return PyDict_GetItem(verdicts, index.ptr()) == Py_True;
}

// The kernels advance only an ordinary counter, beside running statistics.
bool can_count(const Tensor& counter, const Tensor& input, const OptionalTensor& mean) {
  return mean && counter.scalar_type() == at::kLong && counter.numel() == 1 &&
         counter.device() == input.device();
}

// Takes the verdicts on devices, then the arguments of functional.batch_norm and a counter, with a
// momentum of None for a cumulative average. Returns None, having done nothing, unless the call is
// an ordinary one.
PyObject* batch_norm(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 15, "expected 15 arguments, but got ", count);
  PyObject* const verdicts = *args++;
  OptionalTensor input, mean, variance, weight, bias, residual, slopes, mask, counter;
  const bool cumulative = args[6] == Py_None;
  double momentum = 0, eps, slope = 0;
  std::optional<std::string_view> activation;
  if (!(is_plain_eager() && read_tensor(args[0], input) && input && is_served(*input, verdicts) &&
        read_tensor(args[1], mean) && read_tensor(args[2], variance) &&
        read_tensor(args[3], weight) && read_tensor(args[4], bias) && PyBool_Check(args[5]) &&
        (cumulative || read_float(args[6], momentum)) && read_float(args[7], eps) &&
        read_name(args[8], activation) &&
        (read_float(args[9], slope) || (activation == "prelu" && read_tensor(args[9], slopes))) &&
        read_tensor(args[10], residual) && PyBool_Check(args[11]) && read_tensor(args[12], mask) &&
        read_tensor(args[13], counter) &&
        (counter ? can_count(*counter, *input, mean) : !cumulative))) {
    Py_RETURN_NONE;
  }
  using Eager = dnnl_norm::Operator<dnnl_norm::batch_norm_eager>;
  const auto& op = dnnl_norm::find_operator<Eager::kernel>("dnnl_norm::_batch_norm_eager");
  Tensor output;
  {
    const pybind11::gil_scoped_release release;
    output =
        op.call(*input, mean, variance, args[5] == Py_True, momentum, args[11] == Py_True, counter,
                cumulative, false, weight, bias, residual, eps, activation, slope, slopes, mask, 0);
  }
  return THPVariable_Wrap(std::move(output.defined() ? output : *input));
  END_HANDLE_TH_ERRORS
}

// Takes the verdicts, then the arguments of _batch_norm_accepts. Returns None unless it can read
// them.
PyObject* accepts(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 9, "expected 9 arguments, but got ", count);
  PyObject* const verdicts = *args++;
  OptionalTensor input, mean, variance, weight, bias;
  double momentum = 0, eps;
  if (!(read_tensor(args[0], input) && input && is_served(*input, verdicts) &&
        read_tensor(args[1], mean) && read_tensor(args[2], variance) &&
        read_tensor(args[3], weight) && read_tensor(args[4], bias) && PyBool_Check(args[5]) &&
        (args[6] == Py_None || read_float(args[6], momentum)) && read_float(args[7], eps))) {
    Py_RETURN_NONE;
  }
  return PyBool_FromLong(dnnl_norm::batch_norm_accepts(*input, mean, variance, weight, bias,
                                                       args[5] == Py_True, momentum, eps));
  END_HANDLE_TH_ERRORS
}

// The verdicts, the input, and the fields of a Groups from _group_norm/arguments.py.
struct GroupArguments {
  static constexpr int kCount = 10;
  OptionalTensor input, mean, variance, weight, bias;
  std::optional<int64_t> groups;
  bool use_input_stats;
  double momentum, eps;

  bool read(PyObject* const* args) {
    PyObject* const verdicts = *args++;
    if (args[1] != Py_None) {
      if (!PyLong_CheckExact(args[1])) return false;
      int overflow;  // Then it gives -1, which is refused.
      groups = PyLong_AsLongLongAndOverflow(args[1], &overflow);
    }
    use_input_stats = args[6] == Py_True;
    return read_tensor(args[0], input) && input && is_served(*input, verdicts) &&
           read_tensor(args[2], mean) && read_tensor(args[3], variance) &&
           read_tensor(args[4], weight) && read_tensor(args[5], bias) && PyBool_Check(args[6]) &&
           read_float(args[7], momentum) && read_float(args[8], eps);
  }

  bool are_accepted() const {
    return dnnl_norm::group_norm_accepts(*input, groups, mean, variance, weight, bias,
                                         use_input_stats, momentum, eps);
  }
};

// Takes GroupArguments. Returns None unless it can read them.
PyObject* group_accepts(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  GroupArguments call;
  if (count != GroupArguments::kCount || !call.read(args)) Py_RETURN_NONE;
  return PyBool_FromLong(call.are_accepted());
  END_HANDLE_TH_ERRORS
}

// Takes GroupArguments, an Epilogue's fields, a sample's scale and shift, and `inplace`. Returns
// None, having done nothing, unless the call is an ordinary one that stock would take too.
PyObject* group_norm(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  GroupArguments call;
  PyObject* const* const rest = args + GroupArguments::kCount;
  OptionalTensor residual, slopes, scale, shift;
  std::optional<std::string_view> activation;
  double slope = 0;
  if (!(count == GroupArguments::kCount + 6 && is_plain_eager() && call.read(args) &&
        read_tensor(rest[0], residual) && read_name(rest[1], activation) &&
        (read_float(rest[2], slope) || (activation == "prelu" && read_tensor(rest[2], slopes))) &&
        read_tensor(rest[3], scale) && read_tensor(rest[4], shift) && PyBool_Check(rest[5]) &&
        call.are_accepted())) {
    Py_RETURN_NONE;
  }
  using Eager = dnnl_norm::Operator<dnnl_norm::group_norm_eager>;
  const auto& op = dnnl_norm::find_operator<Eager::kernel>("dnnl_norm::_group_norm_eager");
  Tensor output;
  {
    const pybind11::gil_scoped_release release;
    output = op.call(*call.input, call.groups, call.mean, call.variance, call.use_input_stats,
                     call.momentum, scale, shift, rest[5] == Py_True, false, call.weight, call.bias,
                     residual, call.eps, activation, slope, slopes, {}, 0);
  }
  return THPVariable_Wrap(std::move(output.defined() ? output : *call.input));
  END_HANDLE_TH_ERRORS
}

PyMethodDef fast_method(const char* name,
                        PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t)) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function)), METH_FASTCALL};
}

PyMethodDef methods[] = {fast_method("accepts", accepts),
                         fast_method("batch_norm", batch_norm),
                         fast_method("group_accepts", group_accepts),
                         fast_method("group_norm", group_norm),
                         fast_method("members", dnnl_norm::modules::members),
                         fast_method("is_as_expected", dnnl_norm::modules::is_as_expected),
                         {}};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "eager", nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit_eager() { return PyModule_Create(&definition); }
