// A CPU library's table. The host can do here, around the kernels, what a GPU does inside them.
#include "cpu/kernels.h"

namespace dnnl_norm::cpu {
namespace {

void count_and_forward(Context& context, const BatchNormForward& call) {
  if (call.mask) return masked::forward(context, call);
  BatchNormForward args = call;
  args.momentum = args.counter.momentum(args.momentum);
  batch_norm_forward(context, args);
  args.counter.advance();
  if (args.count) *args.count = static_cast<double>(args.shape.per_channel());
}

void add_ranks_and_backward(Context& context, const BatchNormBackward& call) {
  if (call.mask) return masked::backward(context, call);
  if (!call.count) return batch_norm_backward(context, call);
  double* const means = context.allocate<double>(2 * call.shape.channels);
  for (int64_t at = 0; at < 2 * call.shape.channels; ++at) means[at] = call.grad_mean(at);
  BatchNormBackward args = call;
  args.grad_means = means;
  args.count = nullptr;
  batch_norm_backward(context, args);
}

constexpr Backend kBackend{count_and_forward, add_ranks_and_backward, merge, lrn};

}  // namespace
}  // namespace dnnl_norm::cpu

const dnnl_norm::Backend* dnnl_norm_backend() { return &dnnl_norm::cpu::kBackend; }
