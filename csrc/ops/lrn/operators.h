// LRN's kernel operators.
#pragma once

#include <string_view>

#include "ops/tensor.h"

namespace dnnl_norm {

// The arguments that all of LRN's schemas share.
inline constexpr const char* kLrnSchema =
    "Tensor input, int size, float alpha=0.0001, float beta=0.75, float k=1.0, "
    "int algorithm=2815, str convention=\"torch\"";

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
