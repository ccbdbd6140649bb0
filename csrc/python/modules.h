// Looks at nn.Modules for the converter, which must do so at every call of every layer. In Python
// that costs more than fusing a small layer saves.
#pragma once

#include <torch/csrc/python_headers.h>

namespace dnnl_norm::modules {

// Takes nn.Module's __getattr__, the names of a module's tables, a module, and names. Returns what
// getattr would for each. None if that might run other code, or fail.
PyObject* members(PyObject*, PyObject* const* args, Py_ssize_t count);

// Takes a module, and an Expectation from _convert/running/untouched.py. Returns whether it holds.
PyObject* is_as_expected(PyObject*, PyObject* const* args, Py_ssize_t count);

}  // namespace dnnl_norm::modules
