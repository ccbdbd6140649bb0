#include "python/recompute/recorded_call.h"

#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <dlfcn.h>

namespace dnnl_norm::recompute {
namespace {

// Unlike at::set_num_threads, these leave other threads and the process's own setting alone. We
// link to no threading library, so each is null unless torch has loaded it.
const auto set_openmp_threads =
    reinterpret_cast<void (*)(int)>(dlsym(RTLD_DEFAULT, "omp_set_num_threads"));
const auto set_mkl_threads =
    reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "MKL_Set_Num_Threads_Local"));

// Runs `work` under `settings`, within an Unwatched. The thread then has its own settings back.
template <class Work>
void run_under(const ThreadSettings& settings, at::DeviceType device, const Work& work) {
  const ThreadSettings own(device);
  const at::ScalarType own_type = at::autocast::get_autocast_dtype(device);
  const bool was_caching = at::autocast::is_autocast_cache_enabled();
  const bool sets_threads = settings.threads != own.threads && set_openmp_threads;
  const bool sets_mkl = sets_threads && set_mkl_threads;
  const int own_mkl_threads = sets_mkl ? set_mkl_threads(settings.threads) : 0;
  const auto restore = c10::make_scope_exit([&] {
    if (sets_threads) set_openmp_threads(own.threads);
    if (sets_mkl) set_mkl_threads(own_mkl_threads);
    std::fesetenv(&own.floating_point);
    at::autocast::set_autocast_dtype(device, own_type);
    at::autocast::set_autocast_cache_enabled(was_caching);
  });
  if (sets_threads) set_openmp_threads(settings.threads);
  std::fesetenv(&settings.floating_point);
  at::autocast::set_autocast_enabled(device, settings.autocast.has_value());
  at::autocast::set_autocast_dtype(device, settings.autocast.value_or(own_type));
  at::autocast::set_autocast_cache_enabled(false);
  const c10::AutoGradMode grad_mode(settings.grad_mode);
  work();
}

bool is_operand(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() &&
         !torch_private::is_wrapped_number(value.toTensor());
}

}  // namespace

ThreadSettings::ThreadSettings(at::DeviceType device)
    : threads(at::get_num_threads()), grad_mode(c10::GradMode::is_enabled()) {
  std::fegetenv(&floating_point);
  if (at::autocast::is_autocast_enabled(device)) {
    autocast = at::autocast::get_autocast_dtype(device);
  }
}

RecordedCall::RecordedCall(const Operator& op, torch::jit::Stack arguments, const Tensor& result,
                           std::vector<Tensor>& operands)
    : op_(op),
      arguments_(std::move(arguments)),
      result_(result),
      settings_(result.device().type()) {
  const auto take = [&](const c10::IValue& value, size_t argument, std::optional<size_t> item) {
    if (!is_operand(value)) return value;
    const bool is_written = !op.is_our_norm && op.writes(argument);
    operands.push_back(value.toTensor());
    gaps_.push_back({argument, item, View(operands.back()), is_written});
    return c10::IValue(Tensor());
  };
  for (size_t argument = 0; argument < arguments_.size(); ++argument) {
    c10::IValue& value = arguments_[argument];
    if (!value.isList()) {
      value = take(value, argument, std::nullopt);
      continue;
    }
    const c10::impl::GenericList list = value.toList().copy();  // TorchScript may reuse its own.
    for (size_t item = 0; item < list.size(); ++item) {
      list.set(item, take(list.get(item), argument, item));
    }
    value = list;
  }
}

// A call such as `mask * 0.1` computes in the default dtype, which may have changed since forward.
bool RecordedCall::would_promote_differently() const {
  const auto is_integral = [](at::ScalarType type) { return c10::isIntegralType(type, true); };
  return default_type_ != c10::get_default_dtype_as_scalartype() && !is_integral(result_.dtype) &&
         std::all_of(gaps_.begin(), gaps_.end(),
                     [&](const Gap& gap) { return is_integral(gap.view.dtype); });
}

Tensor RecordedCall::run(std::vector<Tensor> operands) const {
  TORCH_CHECK_VALUE(operands.size() == gaps_.size(), "expected ", gaps_.size(), " operands");
  const Unwatched unwatched;
  torch::jit::Stack stack = arguments_;
  for (c10::IValue& value : stack) {
    if (value.isList()) value = value.toList().copy();
  }
  // Writing over an operand that was only just rebuilt saves memory, and finds it in the cache.
  const bool runs_in_place = op_.in_place_form && !gaps_.empty() && gaps_[0].argument == 0 &&
                             gaps_[0].view == result_ &&
                             result_.fills(operands[0].storage().nbytes()) &&
                             torch_private::has_storage_to_itself(operands[0]);
  for (size_t index = 0; index < gaps_.size(); ++index) {
    const Gap& gap = gaps_[index];
    Tensor operand = std::move(operands[index]);
    if (gap.is_written && !torch_private::has_storage_to_itself(operand)) operand = operand.clone();
    if (would_promote_differently()) operand = operand.to(result_.dtype);
    if (op_.is_product && gap.view.requires_grad) {
      operand = View(operand).on(operand.storage()).set_requires_grad(true);
    }
    if (gap.item) {
      stack[gap.argument].toList().set(*gap.item, std::move(operand));
    } else {
      stack[gap.argument] = std::move(operand);
    }
  }
  run_under(settings_, result_.device.type(),
            [&] { (runs_in_place ? op_.in_place_form : op_.rebuilt_by)->callBoxed(stack); });
  Tensor result = std::move(stack[0]).toTensor();
  return View(result) == result_ ? result : result_.blank().copy_(result);
}

}  // namespace dnnl_norm::recompute
