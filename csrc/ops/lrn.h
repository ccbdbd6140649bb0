// LRN's kernel operators.
#pragma once

#include <string_view>

#include "ops/tensors.h"

namespace dnnl_norm {

// The checked arguments of an LRN call.
struct LrnWindow {
  LrnWindow(const Tensor& input, int64_t size, double alpha, double beta, double k,
            int64_t algorithm, std::string_view convention);

  int64_t first_axis, last_axis;  // The window lies on these axes and those between them.
  int64_t before, after;
  double alpha;  // Divided by the window's size.
  double beta, k;
};

Tensor lrn_forward(const Tensor& input, int64_t size, double alpha, double beta, double k,
                   int64_t algorithm, std::string_view convention);

Tensor lrn_backward(const Tensor& grad_output, const Tensor& input, int64_t size, double alpha,
                    double beta, double k, int64_t algorithm, std::string_view convention);

}  // namespace dnnl_norm
