// Every operator's schema. Only batch_norm and lrn are public.
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <string>

TORCH_LIBRARY(dnnl_norm, m) {
  const auto define = [&](const std::string& schema) { m.def(schema.c_str()); };
  // A kernel operator has no derivative of its own: backward through it raises.
  const auto define_kernel = [&](const std::string& name, const std::string& signature) {
    define(name + signature);
    m.impl(name.c_str(), torch::dispatch(c10::DispatchKey::Autograd,
                                         torch::autograd::autogradNotImplementedFallback()));
  };

  const std::string batch_norm =
      "Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor? weight=None, Tensor? bias=None, "
      "bool training=False, float momentum=0.1, float eps=1e-05, str? activation=None, "
      "float negative_slope=0.01, Tensor? residual=None";
  define("batch_norm(Tensor input, " + batch_norm + ") -> Tensor");
  // For eager mode only. Returns the output, which `inplace` may make the input, and the stats.
  define("_batch_norm_eager(Tensor(c!) input, " + batch_norm +
         ", bool inplace=False) -> (Tensor, Tensor)");

  // `stats` is (2, C): means, then biased variances. With `for_backward`, the forward operators
  // return it and the workspace; without, both are empty. The layout of the kernels, and so of
  // the workspace, is that of the output: `output`, `grad_input`, or else `strides` if given.
  const std::string layer =
      "Tensor? weight, Tensor? bias, Tensor? residual, float eps, str? activation, float slope";
  define_kernel("_batch_norm_forward", "(Tensor input, Tensor? mean, Tensor? variance, " + layer +
                                           ", bool for_backward) -> (Tensor, Tensor, Tensor)");
  define_kernel("_batch_norm_update",
                "(Tensor input, Tensor(a!) running_mean, Tensor(b!) running_var, float momentum, " +
                    layer + ", bool for_backward) -> (Tensor, Tensor, Tensor)");
  // With a momentum, `mean` and `variance` are running statistics to update.
  define_kernel("_batch_norm_forward_into",
                "(Tensor(c!) output, Tensor input, Tensor(a!)? mean, Tensor(b!)? variance, "
                "float? momentum, " +
                    layer + ", bool for_backward) -> (Tensor, Tensor)");
  define_kernel("_batch_norm_stats", "(Tensor input) -> Tensor");
  // For eager mode only. A row is a rank's count, means and variances. Returns stats and count.
  define_kernel("_batch_norm_merge",
                "(Tensor rows, Tensor(a!)? running_mean, Tensor(b!)? running_var, float momentum) "
                "-> (Tensor, Tensor)");

  const std::string saved =
      "Tensor grad_output, Tensor? input, Tensor stats, Tensor? workspace, " + layer;
  // `wanted` selects among the gradients of the input, weight, bias and residual.
  define_kernel("_batch_norm_backward",
                "(" + saved +
                    ", bool frozen, Tensor? grad_means, bool[4] wanted, int[] strides) -> "
                    "(Tensor, Tensor, Tensor, Tensor)");
  define_kernel("_batch_norm_backward_into",
                "(Tensor(a!) grad_input, " + saved +
                    ", bool frozen, bool[3] wanted) -> (Tensor, Tensor, Tensor)");
  define_kernel("_batch_norm_grad_sums", "(" + saved + ", int[] strides) -> Tensor");

  const std::string lrn =
      "Tensor input, int size, float alpha=0.0001, float beta=0.75, float k=1.0, "
      "int algorithm=2815, str convention=\"torch\"";
  define("lrn(" + lrn + ") -> Tensor");
  define_kernel("_lrn_forward", "(" + lrn + ") -> Tensor");
  define_kernel("_lrn_backward", "(Tensor grad_output, " + lrn + ") -> Tensor");
  // Backward if there is a `grad_output`, else forward.
  define_kernel("_lrn_into", "(Tensor(a!) result, Tensor? grad_output, " + lrn + ") -> ()");
}
