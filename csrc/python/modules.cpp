#include "python/modules.h"

#include <torch/csrc/utils/object_ptr.h>

#include <algorithm>

namespace dnnl_norm::modules {
namespace {

// The items of a tuple. Anything else has none.
struct Items {
  explicit Items(PyObject* tuple)
      : size(PyTuple_Check(tuple) ? PyTuple_GET_SIZE(tuple) : 0),
        first(size ? &PyTuple_GET_ITEM(tuple, 0) : nullptr) {}
  PyObject** begin() const { return first; }
  PyObject** end() const { return first + size; }
  PyObject* operator[](Py_ssize_t index) const { return index < size ? first[index] : Py_None; }
  template <class Test>
  bool all(Test test) const {
    return std::all_of(begin(), end(), test);
  }

  Py_ssize_t size;
  PyObject** first;
};

// These two give a borrowed reference, or null.
PyObject* in_dict(PyObject* dict, PyObject* name) {
  return dict && PyDict_Check(dict) && PyUnicode_Check(name) ? PyDict_GetItem(dict, name) : nullptr;
}

PyObject* in_class(PyObject* object, PyObject* name) {
  return PyUnicode_Check(name) ? _PyType_Lookup(Py_TYPE(object), name) : nullptr;
}

bool is_empty(PyObject* dict) { return dict && PyDict_Check(dict) && PyDict_GET_SIZE(dict) == 0; }

bool has_stock_lookup(PyObject* module, PyObject* stock_getattr) {
  static PyObject* const getattr = PyUnicode_InternFromString("__getattr__");
  static PyObject* const getattribute = PyUnicode_InternFromString("__getattribute__");
  return in_class(module, getattr) == stock_getattr &&
         in_class(module, getattribute) == _PyType_Lookup(&PyBaseObject_Type, getattribute);
}

}  // namespace

PyObject* members(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 4 || !has_stock_lookup(args[2], args[0])) Py_RETURN_NONE;
  const Items tables(args[1]), names(args[3]);
  THPObjectPtr own(PyObject_GenericGetDict(args[2], nullptr));
  THPObjectPtr found(own ? PyTuple_New(names.size) : nullptr);
  for (Py_ssize_t index = 0; found && index < names.size; ++index) {
    PyObject* value = in_dict(own.get(), names[index]);
    for (PyObject* table : tables) {
      if (!value) value = in_dict(in_dict(own.get(), table), names[index]);
    }
    if (!value || in_class(args[2], names[index])) Py_RETURN_NONE;
    PyTuple_SET_ITEM(found.get(), index, Py_NewRef(value));
  }
  return found.release();
}

PyObject* is_as_expected(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 2) Py_RETURN_NONE;
  THPObjectPtr own(PyObject_GenericGetDict(args[0], nullptr));
  if (!own) return nullptr;
  const Items expected(args[1]);
  const auto of_class = [&](PyObject* pair) {
    return in_class(args[0], Items(pair)[0]) == Items(pair)[1];
  };
  const auto is_absent = [&](PyObject* name) { return !in_dict(own.get(), name); };
  const auto has_no_hooks = [&](PyObject* name) { return is_empty(in_dict(own.get(), name)); };
  const auto is_unpatched = [](PyObject* place) {
    return in_dict(Items(place)[0], Items(place)[1]) == Items(place)[2];
  };
  return PyBool_FromLong(Items(expected[0]).all(of_class) && Items(expected[1]).all(is_absent) &&
                         Items(expected[2]).all(has_no_hooks) && Items(expected[3]).all(is_empty) &&
                         Items(expected[4]).all(is_unpatched));
}

}  // namespace dnnl_norm::modules
