#include "ops/lrn/operators.h"

#include <algorithm>

#include "ops/context.h"
#include "ops/kernel_arguments.h"
#include "ops/layout.h"
#include "ops/overlap.h"
#include "ops/registration.h"

namespace dnnl_norm {
namespace {

constexpr int64_t kAcrossChannels = 0xAFF, kWithinChannel = 0xBFF;

// Fills in the geometry. Fails if another axis lies between the window's in memory.
bool describe(Lrn& args, const LrnWindow& window, const Layout& layout, int64_t numel) {
  c10::SmallVector<int64_t, 5> axes;
  for (int64_t axis = window.first_axis; axis <= window.last_axis; ++axis) {
    if (layout.size(axis) > 1) axes.push_back(axis);
  }
  TORCH_CHECK(axes.size() <= kMaxWindowAxes, "expected at most ", kMaxWindowAxes, " window axes");
  std::sort(axes.begin(), axes.end(),
            [&](int64_t a, int64_t b) { return layout.stride(a) > layout.stride(b); });
  args.axes = std::max<int>(1, axes.size());
  args.extents[0] = 1;
  args.inner = axes.empty() ? numel : layout.stride(axes.back());
  int64_t span = args.inner, largest = 1;
  for (size_t index = axes.size(); index-- > 0;) {
    if (layout.stride(axes[index]) != span) return false;
    args.extents[index] = layout.size(axes[index]);
    span *= args.extents[index];
    largest = std::max(largest, args.extents[index]);
  }
  args.outer = numel / span;
  args.before = std::min(window.before, largest - 1);
  args.after = std::min(window.after, largest - 1);
  return true;
}

// Backward if `grad_output` is defined, else forward.
void run(const Tensor& result, const Tensor& grad_output, const Tensor& input,
         const LrnWindow& window) {
  if (input.is_meta() || input.numel() == 0) return;
  const Layout layout(result);
  check_storage(result, "result");
  Lrn args{};
  if (!describe(args, window, layout, input.numel())) {
    const Tensor contiguous = Layout::contiguous(input).allocate();
    run(contiguous, grad_output, input, window);
    result.copy_(contiguous);
    return;
  }
  DeviceContext context(input.device());
  const Tensor x = layout.arrange(input, "input");
  const Tensor dy = layout.arrange(grad_output, "grad_output");
  if (dy.defined()) {
    check_disjoint(result, "result", x, "input");
    check_same_or_disjoint(result, "result", dy, "grad_output");
  } else {
    check_same_or_disjoint(result, "result", x, "input");
  }
  args.dtype = kernel_dtype(input);
  args.alpha = window.alpha;
  args.beta = window.beta;
  args.k = window.k;
  args.result = result.mutable_data_ptr();
  args.input = x.const_data_ptr();
  args.grad_output = data_or_null(dy);
  context.backend().lrn(context, args);
}

Tensor run_into_new(const Tensor& grad_output, const Tensor& input, const LrnWindow& window) {
  check_alike(grad_output, "grad_output", input);
  Tensor result = Layout(input).allocate();
  run(result, grad_output, input, window);
  return result;
}

void lrn_into(const Tensor& result, const OptionalTensor& grad_output, const Tensor& input,
              int64_t size, double alpha, double beta, double k, int64_t algorithm,
              std::string_view convention) {
  const LrnWindow window(input, size, alpha, beta, k, algorithm, convention);
  TORCH_CHECK(result.defined(), "expected result to be a tensor, but got None");
  check_alike(result, "result", input);
  check_alike(or_undefined(grad_output), "grad_output", input);
  check_dense(result, "result");
  torch_private::advance_version(result);
  run(result, or_undefined(grad_output), input, window);
}

}  // namespace

LrnWindow::LrnWindow(const Tensor& input, int64_t size, double alpha, double beta, double k,
                     int64_t algorithm, std::string_view convention)
    : beta(beta), k(k) {
  TORCH_CHECK(input.defined(), "expected input to be a tensor, but got None");
  TORCH_CHECK_VALUE(input.dim() >= 3, "expected input to have at least 3 dimensions, ",
                    "(N, C, ...), but got shape ", input.sym_sizes());
  check_floating(input, "input");
  TORCH_CHECK_VALUE(size >= 1, "expected size to be at least 1, but got ", size);
  for (const auto& [name, value] : {std::pair{"alpha", alpha}, {"beta", beta}, {"k", k}}) {
    TORCH_CHECK_VALUE(std::isfinite(value), "expected ", name, " to be finite, but got ", value);
  }
  TORCH_CHECK_VALUE(algorithm == kAcrossChannels || algorithm == kWithinChannel,
                    "expected algorithm to be LRN_ACROSS_CHANNELS or LRN_WITHIN_CHANNEL, but got ",
                    algorithm);
  TORCH_CHECK_VALUE(convention == "torch" || convention == "onnx" || convention == "onednn",
                    "expected convention to be 'torch', 'onnx' or 'onednn', but got '", convention,
                    "'");
  first_axis = algorithm == kAcrossChannels ? 1 : 2;
  last_axis = algorithm == kAcrossChannels ? 1 : input.dim() - 1;
  before = convention == "torch" ? size / 2 : (size - 1) / 2;
  after = convention == "onnx" ? size / 2 : (size - 1) / 2;
  this->alpha = alpha / std::pow(static_cast<double>(size), last_axis - first_axis + 1);
}

Tensor lrn_forward(const Tensor& input, int64_t size, double alpha, double beta, double k,
                   int64_t algorithm, std::string_view convention) {
  return run_into_new({}, input, {input, size, alpha, beta, k, algorithm, convention});
}

Tensor lrn_backward(const Tensor& grad_output, const Tensor& input, int64_t size, double alpha,
                    double beta, double k, int64_t algorithm, std::string_view convention) {
  TORCH_CHECK(grad_output.defined(), "expected grad_output to be a tensor, but got None");
  return run_into_new(grad_output, input, {input, size, alpha, beta, k, algorithm, convention});
}

TORCH_LIBRARY_FRAGMENT(dnnl_norm, m) {
  const std::string call = kLrnSchema;
  define_kernel(m, "_lrn_forward(" + call + ") -> Tensor", lrn_forward,
                Derivative::kRegisteredApart);
  define_kernel(m, "_lrn_backward(Tensor grad_output, " + call + ") -> Tensor", lrn_backward);
  // Backward if there is a `grad_output`, else forward.
  define_kernel(m, "_lrn_into(Tensor(a!) result, Tensor? grad_output, " + call + ") -> ()",
                lrn_into);
}

}  // namespace dnnl_norm
