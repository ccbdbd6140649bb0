#include "ops/norm/autograd.h"

#include <ATen/EmptyTensor.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorOperators.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "ops/norm/second_order.h"
#include "ops/ownership.h"

namespace dnnl_norm {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// What a node keeps of a Saved, and what it gets back.
class Keeper {
  // These share one entry of saved_data, because each entry adds to the cost of a small call.
  struct Flags {
    Activation activation;
    bool frozen, hides, grouped;
    uint8_t present;  // A bit for each Result whose tensor the node has an edge to.
  };

  // From kStats on, a hook that compresses what it gets would ruin them.
  enum Slot { kX, kScale, kAddend, kSlope, kGrad, kStats, kWorkspace, kMask, kCopies };

 public:
  Saved saved{};
  Tensor grad;  // Backward's own, if this is its node.
  Wanted wanted{};

  static void save(AutogradContext* ctx, const Saved& s, bool exact_hooks,
                   const Tensor& grad = {}) {
    ctx->set_materialize_grads(false);
    auto& data = ctx->saved_data;
    const bool rebuilds = needs_argument(s.activation);
    variable_list kept{s.input,     s.weight, rebuilds ? s.residual : Tensor(),
                       s.slopes,    grad,     s.stats,
                       s.workspace, s.mask};
    // The argument must come out as it was, whatever happens to the parameters. A bias for each
    // sample gives its gradient a shape.
    if (rebuilds || (s.bias.defined() && s.bias.dim() == 2)) {
      for (const Tensor* each : {&s.weight, &s.bias, &s.slopes}) {
        kept.push_back(copy_of(*each));
      }
      if (s.bias.defined() && s.bias.requires_grad()) data["bias"] = s.bias;  // Only its graph.
    }
    const bool hides = !exact_hooks && at::SavedTensorDefaultHooks::get_hooks();
    if (hides) {
      data["hidden"] = variable_list(kept.begin() + kStats, kept.end());
      kept.resize(kStats);
    }
    ctx->save_for_backward(std::move(kept));
    const bool has_input = s.input.defined() || !grad.defined();
    const auto present =
        static_cast<uint8_t>(has_input << kInput | s.weight.defined() << kWeight |
                             s.bias.defined() << kBias | s.residual.defined() << kResidual |
                             s.slopes.defined() << kSlopes | grad.defined() << kSums);
    data["flags"] =
        bit_cast<int64_t>(Flags{s.activation, s.frozen, hides, s.group_size != 0, present});
    data["eps"] = s.eps;
    if (leaks(s.activation)) data["slope"] = s.slope;
    if (s.group_size) data["group_size"] = s.group_size;
    if (!s.strides.empty()) data["strides"] = s.strides;
  }

  // A hook may have cast the full-size tensors from `type`.
  Keeper(AutogradContext* ctx, at::ScalarType type) {
    variable_list t = ctx->get_saved_variables();
    auto& data = ctx->saved_data;
    const auto flags = bit_cast<Flags>(data.at("flags").toInt());
    if (flags.hides) {
      for (Tensor& each : data.at("hidden").toTensorVector()) t.push_back(std::move(each));
      if (!torch::autograd::get_current_graph_task_keep_graph()) data.erase("hidden");
    }
    for (Tensor* full : {&t[kX], &t[kAddend], &t[kGrad]}) {
      if (full->defined() && full->scalar_type() != type) *full = full->to(type);
    }
    const double slope = leaks(flags.activation) ? data.at("slope").toDouble() : 0;
    saved = {
        {{t[kAddend], flags.activation, slope}, t[kScale], {}, t[kMask], data.at("eps").toDouble()},
        t[kX],
        t[kStats],
        t[kWorkspace],
        flags.frozen};
    if (flags.grouped) saved.group_size = data.at("group_size").toInt();
    grad = t[kGrad];
    if (t.size() > kCopies) {
      const auto bias = data.find("bias");
      saved.weight = reattached(t[kCopies], t[kScale]);
      saved.bias =
          reattached(t[kCopies + 1], bias == data.end() ? Tensor() : bias->second.toTensor());
      saved.slopes = reattached(t[kCopies + 2], t[kSlope]);
    }
    if (const auto strides = data.find("strides"); strides != data.end()) {
      saved.strides = strides->second.toIntVector();
    }
    for (size_t index = 0, edge = 0; index < wanted.size(); ++index) {
      wanted[index] = flags.present >> index & 1 && ctx->needs_input_grad(edge++);
    }
  }

  // Both nodes take kArguments arguments, which start with the tensors in the order of Result.
  static constexpr size_t kArguments = 9;

  variable_list results(Gradients grads) const {
    variable_list list(kArguments);
    for (size_t index = 0; index < wanted.size(); ++index) {
      if (wanted[index]) list[index] = std::move(grads[index]);
    }
    return list;
  }

 private:
  // Two calls of clone() would add a tenth to a small step.
  static Tensor copy_of(const Tensor& vector) {
    if (!vector.defined()) return vector;
    if (!vector.is_cpu() || is_traced(vector) || !vector.is_contiguous() || vector.is_neg() ||
        !vector.const_data_ptr()) {
      return vector.clone();
    }
    Tensor copy = at::detail::empty_cpu(vector.sizes(), vector.scalar_type());
    memcpy(copy.mutable_data_ptr(), vector.const_data_ptr(), vector.nbytes());
    return copy;
  }

  // The values of `copy`, with the derivative of `original`.
  static Tensor reattached(const Tensor& copy, const Tensor& original) {
    return wants_grad(original) ? copy + (original - original.detach()) : copy;
  }
};

// Calls Node::apply with the tensors of `t` spelled out, since that is how autograd finds them.
template <class Node, class... Rest>
auto record(const Tensor& input, const Transform& t, Rest&&... rest) {
  return Node::apply(or_none(input), or_none(t.weight), or_none(t.bias), or_none(t.residual),
                     or_none(t.slopes), std::forward<Rest>(rest)...);
}

using Edge = const OptionalTensor&;

// Backward under create_graph=True. It holds only the gradient that it was given.
struct NormGradient : torch::autograd::Function<NormGradient> {
  static variable_list forward(AutogradContext* ctx, Edge, Edge, Edge, Edge, Edge,
                               const Tensor& grad, const Saved& saved, const Wanted& wanted) {
    Gradients grads = saved.gradients(grad, wanted);
    // Once through a gate that does not leak, it serves as well, and a shortcut's norm may keep it
    // too.
    const bool is_alike =
        wanted[kResidual] && is_gated(saved.activation) && !leaks(saved.activation);
    Keeper::save(ctx, saved, false, is_alike ? grads[kResidual] : grad);
    ctx->saved_data["results"] = wanted;
    ctx->saved_data["type"] = grad.scalar_type();
    variable_list results;
    for (Tensor& each : grads) {
      if (each.defined()) results.push_back(std::move(each));
    }
    return results;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    if (std::none_of(grads.begin(), grads.end(), std::mem_fn(&Tensor::defined))) {
      return variable_list(Keeper::kArguments);
    }
    const Keeper kept(ctx, ctx->saved_data.at("type").toScalarType());
    const Gradients of_results = in_places(grads, ctx->saved_data.at("results").to<Wanted>());
    return kept.results(second_gradients(kept.saved, kept.grad, of_results));
  }

  static Gradients in_places(const variable_list& list, const Wanted& present) {
    Gradients grads;
    for (size_t index = 0, next = 0; index < grads.size(); ++index) {
      if (present[index]) grads[index] = list[next++];
    }
    return grads;
  }
};

ForwardResults run_forward(const Transform& t, const Tensor& input, const Settings& s,
                           bool for_backward) {
  const bool update = s.training && or_undefined(s.running_mean).defined();
  if (s.counter || s.inplace) {
    ForwardResults results = Operator<norm_forward_into>::call(
        "dnnl_norm::_batch_norm_forward_into", t, s.inplace ? OptionalTensor(input) : std::nullopt,
        input, s.running_mean, s.running_var, update ? std::optional(s.momentum) : std::nullopt,
        s.counter, s.cumulative, for_backward);
    if (s.inplace) std::get<0>(results) = input;
    return results;
  }
  if (update) {
    return Operator<norm_update>::call("dnnl_norm::_batch_norm_update", t, input, *s.running_mean,
                                       or_undefined(s.running_var), s.momentum, for_backward);
  }
  return Operator<norm_forward>::call("dnnl_norm::_batch_norm_forward", t, input, s.running_mean,
                                      s.running_var, for_backward);
}

template <class Named>
struct NormFunction : torch::autograd::Function<Named> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* ctx, Edge input, Edge, Edge, Edge, Edge,
                        const Transform& t, const Settings& s, bool keep_input,
                        ForwardResults* results) {
    Tensor output;
    auto& [unused, stats, workspace] = *results;
    std::tie(output, stats, workspace) = run_forward(t, *input, s, true);
    if (s.inplace) ctx->mark_dirty({*input});
    Saved saved{t, keep_input ? *input : Tensor(), stats, workspace, !s.training};
    // Whatever layout a hook gives the input, backward then seldom has to reorder the workspace.
    if (workspace.defined() && !is_traced(output)) saved.strides = output.strides().vec();
    Keeper::save(ctx, saved, s.exact_hooks);
    return output;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const Tensor& grad = grads[0];
    if (!grad.defined()) return variable_list(Keeper::kArguments);
    const Keeper kept(ctx, grad.scalar_type());
    const auto& [saved, unused, wanted] = kept;
    if (!c10::GradMode::is_enabled() && !has_tangent(grad)) {
      return kept.results(saved.gradients(grad, wanted, can_overwrite_gradient(grad)));
    }
    if (!is_ordinary_gradient(grad)) return kept.results(saved.composite_gradients(grad));
    const variable_list list = record<NormGradient>(saved.input, saved, grad, saved, wanted);
    return kept.results(NormGradient::in_places(list, wanted));
  }
};

// One node, under the names that profilers and errors show.
struct BatchNormFunction : NormFunction<BatchNormFunction> {};
struct GroupNormFunction : NormFunction<GroupNormFunction> {};

// Whether overwriting `input` is legal for autograd, and leaves the other arguments intact.
bool can_overwrite(const Tensor& input, const Transform& t, const Settings& s, bool recording) {
  if (!input.is_non_overlapping_and_dense() || input.is_neg() || t.mask.defined()) return false;
  if (input.is_inference() && !c10::InferenceMode::is_enabled()) return false;
  if (recording && (input.is_view() || (input.is_leaf() && input.requires_grad()))) return false;
  for (const Tensor* other : {&t.weight, &t.bias, &t.residual, &t.slopes,
                              &or_undefined(s.running_mean), &or_undefined(s.running_var)}) {
    if (other->defined() && other->is_alias_of(input)) return false;
  }
  return true;
}

// A traced graph holds the two operators below, and may be differentiated.
ForwardResults as_operator(const Transform& t, const Tensor& input, const Settings& s,
                           bool for_backward) {
  check_norm_rank(input);
  TORCH_CHECK(!is_differentiated(or_undefined(s.running_mean)) &&
                  !is_differentiated(or_undefined(s.running_var)),
              "expected the given statistics not to require grad: batch_norm is not ",
              "differentiable with respect to them");
  ForwardResults results = differentiable_forward(t, input, s, for_backward);
  return for_backward ? results : ForwardResults{std::get<0>(results), {}, {}};
}

ForwardResults forward_with_autograd(const Transform& t, const Tensor& input,
                                     const OptionalTensor& mean, const OptionalTensor& variance,
                                     bool for_backward) {
  return as_operator(t, input, {mean, variance, !or_undefined(mean).defined()}, for_backward);
}

ForwardResults update_with_autograd(const Transform& t, const Tensor& input,
                                    const Tensor& running_mean, const Tensor& running_var,
                                    double momentum, bool for_backward) {
  return as_operator(t, input, {running_mean, running_var, true, momentum}, for_backward);
}

}  // namespace

ForwardResults differentiable_forward(const Transform& t, const Tensor& input, Settings s,
                                      bool for_backward) {
  bool recording = false;
  for (const Tensor* each : {&input, &t.weight, &t.bias, &t.residual, &t.slopes}) {
    TORCH_CHECK_NOT_IMPLEMENTED(!has_tangent(*each),
                                "expected no forward-mode tangent: for those, call "
                                "the function in torch_dnnl_norm.functional");
    recording = recording || wants_grad(*each);
  }
  const bool traced = (recording || s.inplace) && is_traced(input);
  const bool keep_input =
      recording && (s.training || traced || needs_argument(t.activation) || wants_grad(t.weight));
  s.inplace = s.inplace && !keep_input && !traced && can_overwrite(input, t, s, recording);
  if (!recording) return run_forward(t, input, s, for_backward);
  ForwardResults results;
  std::get<0>(results) = t.group_size
                             ? record<GroupNormFunction>(input, t, t, s, keep_input, &results)
                             : record<BatchNormFunction>(input, t, t, s, keep_input, &results);
  return results;
}

TORCH_LIBRARY_IMPL(dnnl_norm, Autograd, m) {
  m.impl("_batch_norm_forward", Operator<forward_with_autograd>::kernel);
  m.impl("_batch_norm_update", Operator<update_with_autograd>::kernel);
}

}  // namespace dnnl_norm
