// What the watcher knows of an operator. Python's table is asked once for each.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <torch/csrc/utils/pybind.h>

namespace dnnl_norm::recompute {

// The values of _recompute/operators.py's Role.
enum class Role {
  kIgnored,  // It only makes a view, or only calls other operators.
  kKernel,
  kOurs,     // It calls our kernels, and saves tensors through an autograd node of its own.
  kExposes,  // It lets code that we cannot watch reach its arguments.
  kReplacesData,
};

// One of ATen's or ours, since nobody else's schema is trusted. Python's Facts explains the fields.
struct Operator {
  c10::OperatorHandle handle;
  pybind11::handle facts;  // Python's record, which is never freed.
  Role role;
  std::vector<size_t> written;  // The places of the arguments that it may write.
  bool is_offered, is_product, is_our_norm, saves_little, is_clone;
  // What a rebuild runs, and the in-place form that it may run in its stead.
  std::optional<c10::OperatorHandle> rebuilt_by, in_place_form;

  bool writes(size_t place) const { return std::count(written.begin(), written.end(), place); }
  size_t argument_count() const { return handle.schema().arguments().size(); }
  size_t result_count() const { return handle.schema().returns().size(); }

  // Null for anybody else's operator, and for what is no operator, such as a custom Function.
  static const Operator* of(const at::RecordFunction& function, pybind11::handle describe);
};

}  // namespace dnnl_norm::recompute
