// The operator that merges every rank's statistics for SyncBatchNorm.
#include <ATen/ops/empty.h>

#include "ops/context.h"
#include "ops/kernel_arguments.h"
#include "ops/norm/counter.h"
#include "ops/overlap.h"
#include "ops/registration.h"

namespace dnnl_norm {
namespace {

void check_running(const Tensor& running, const char* name, const Tensor& rows, int64_t channels) {
  check_device(running, name, rows);
  check_floating(running, name);
  TORCH_CHECK(running.dim() == 1 && running.size(0) == channels, "expected ", name,
              " to have shape [", channels, "], a value per channel, but got ", running.sizes());
  check_writable_vector(running, name);
  check_disjoint(running, name, rows, "rows");
}

std::tuple<Tensor, Tensor, Tensor> norm_merge(const Tensor& rows,
                                              const OptionalTensor& running_mean,
                                              const OptionalTensor& running_var, double momentum,
                                              const OptionalTensor& counter, bool cumulative) {
  TORCH_CHECK(rows.defined(), "expected rows to be a tensor, but got None");
  TORCH_CHECK(rows.scalar_type() == at::kDouble && rows.dim() == 2 && rows.size(0) > 0 &&
                  rows.size(1) > 1 && rows.size(1) % 2 == 1,
              "expected rows to be float64 with shape (ranks, 1 + 2 * channels), but got ",
              rows.scalar_type(), rows.sizes());
  TORCH_CHECK_VALUE(rows.is_contiguous(), "expected rows to be contiguous, but got strides ",
                    rows.strides());
  check_storage(rows, "rows");
  const Tensor &mean = or_undefined(running_mean), &variance = or_undefined(running_var);
  TORCH_CHECK_VALUE(mean.defined() == variance.defined(),
                    "expected running_mean and running_var together, but one is None");
  TORCH_CHECK_VALUE(std::isfinite(momentum), "expected momentum to be finite, but got ", momentum);
  check_counter(or_undefined(counter), cumulative, rows);

  DeviceContext context(rows.device());
  Merge args{rows.size(0), rows.size(1) / 2, rows.const_data_ptr<double>()};
  Tensor stats = at::empty({2, args.channels}, rows.options());
  Tensor count = at::empty({}, rows.options());
  Tensor accepted = at::empty({}, rows.options().dtype(at::kBool));
  if (mean.defined()) {
    check_running(mean, "running_mean", rows, args.channels);
    check_running(variance, "running_var", rows, args.channels);
    check_running_pair(mean, variance);
    begin_updating(mean);
    begin_updating(variance);
  }
  args.stats = stats.mutable_data_ptr<double>();
  args.count = count.mutable_data_ptr<double>();
  args.accepted = accepted.mutable_data_ptr<bool>();
  args.running_mean = channel_vector(mean, "running_mean");
  args.running_variance = channel_vector(variance, "running_var");
  args.momentum = momentum;
  args.counter = begin_counting(or_undefined(counter), cumulative);
  context.backend().merge(context, args);
  return {std::move(stats), std::move(count), std::move(accepted)};
}

}  // namespace

// A row is a rank's count, means and variances. Returns the stats, the count, and whether
// every rank accepted its input.
TORCH_LIBRARY_FRAGMENT(dnnl_norm, m) {
  define_kernel(m,
                "_norm_merge(Tensor rows, Tensor(a!)? running_mean, Tensor(b!)? running_var, "
                "float momentum, Tensor(c!)? counter=None, bool cumulative=False) -> (Tensor, "
                "Tensor, Tensor)",
                norm_merge, Derivative::kNone, Use::kEagerOnly);
}

}  // namespace dnnl_norm
