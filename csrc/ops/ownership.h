// Whether backward may write over the gradient that it was handed.
#pragma once

#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "ops/tensor.h"

namespace dnnl_norm {

// A node on another stream may have let go of a gradient that its kernels have yet to read.
inline bool backward_keeps_to_one_stream() {
  thread_local int known_task = -1;
  thread_local bool answer = false;
  const int task = torch::autograd::get_current_graph_task_id();
  if (task == known_task) return answer;
  known_task = task;
  const auto* nodes = torch::autograd::get_current_graph_task_nodes_in_graph();
  if (!nodes) return answer = false;
  std::optional<c10::Stream> only;
  for (torch::autograd::Node* node : *nodes) {
    const std::optional<c10::Stream> stream = node->stream();
    if (stream && only && *stream != *only) return answer = false;
    if (stream) only = stream;
  }
  return answer = true;
}

// The caller's reference must be the only one. A Python object, such as a hook is given, counts as
// another, and so does any view of the storage.
inline bool can_overwrite_gradient(const Tensor& grad) {
  if (grad.use_count() != 1 || grad.weak_use_count() != 1) return false;
  if (at::isTensorSubclassLike(grad) || !grad.has_storage()) return false;
  if (grad.is_neg() || grad._is_zerotensor() || grad.is_inference()) return false;
  const c10::Storage& storage = grad.storage();
  // Other memory is borrowed: from NumPy, say, from another process, or until it is written.
  const bool owns_memory =
      storage.allocator() && storage.data_ptr().get_deleter() == storage.allocator()->raw_deleter();
  return storage.use_count() == 1 && owns_memory &&
         (grad.is_cpu() || backward_keeps_to_one_stream());
}

}  // namespace dnnl_norm
