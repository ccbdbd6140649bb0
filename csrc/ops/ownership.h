// Whether backward may write over the gradient that it was handed.
#pragma once

#include <torch/csrc/autograd/function.h>

#include "ops/torch_private.h"

namespace dnnl_norm {

// A node on another stream may have let go of a gradient that its kernels have yet to read.
inline bool backward_keeps_to_one_stream() {
  thread_local int known_task = -1;
  thread_local bool answer = false;
  const int task = torch_private::backward_pass_id();
  if (task == known_task) return answer;
  known_task = task;
  const auto* nodes = torch_private::backward_nodes();
  if (!nodes) return answer = false;
  std::optional<c10::Stream> only;
  for (torch::autograd::Node* node : *nodes) {
    const std::optional<c10::Stream> stream = node->stream();
    if (stream && only && *stream != *only) return answer = false;
    if (stream) only = stream;
  }
  return answer = true;
}

inline bool can_overwrite_gradient(const Tensor& grad) {
  return torch_private::is_plain_memory(grad) && !grad.is_inference() &&
         torch_private::is_sole_reference(grad) &&
         (grad.is_cpu() || backward_keeps_to_one_stream());
}

}  // namespace dnnl_norm
