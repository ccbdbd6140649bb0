#include "ops/norm/autograd.h"

#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "ops/copy.h"
#include "ops/norm/keeping.h"
#include "ops/norm/second_order.h"
#include "ops/ownership.h"

namespace dnnl_norm {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Puts a Saved into a node, and takes it out again. Keeping says which of its tensors go in.
class Keeper {
  // These share one entry of saved_data, because each entry adds to the cost of a small call.
  struct Flags {
    Activation activation;
    bool frozen, hides, grouped;
    uint8_t present;  // A bit for each Result whose tensor the node has an edge to.
  };

  // The places of the saved tensors. A saved-tensor hook that compresses what it gets would ruin
  // those from kStats on, so they are hidden from any hook that is not known to be exact.
  enum Slot { kX, kScale, kAddend, kSlope, kGrad, kStats, kWorkspace, kMask, kCopies };

 public:
  Saved saved{};
  Tensor grad;  // Backward's own, if this is its node.
  Wanted wanted{};

  // `given` has the caller's parameters, where `s` may have copies of them.
  static void save(AutogradContext* ctx, const Saved& s, const Transform& given,
                   const Keeping& keeping, bool exact_hooks, const Tensor& grad = {}) {
    ctx->set_materialize_grads(false);
    auto& data = ctx->saved_data;
    const auto only_if = [](bool keeps, const Tensor& each) { return keeps ? each : Tensor(); };
    variable_list kept{only_if(keeping.input, s.input),
                       only_if(keeping.weight, given.weight),
                       only_if(keeping.residual, s.residual),
                       only_if(keeping.slopes, given.slopes),
                       grad,
                       s.stats,
                       s.workspace,
                       s.mask};
    if (keeping.copies) kept.insert(kept.end(), {s.weight, s.bias, s.slopes});
    const bool hides = !exact_hooks && torch_private::SavedTensorHooks::program_has_any();
    if (hides) {
      data["hidden"] = variable_list(kept.begin() + kStats, kept.end());
      kept.resize(kStats);
    }
    ctx->save_for_backward(std::move(kept));
    const auto present =
        static_cast<uint8_t>(s.input.defined() << kInput | s.weight.defined() << kWeight |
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
      if (!torch_private::backward_retains_graph()) data.erase("hidden");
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
      saved.weight = t[kCopies], saved.bias = t[kCopies + 1], saved.slopes = t[kCopies + 2];
      saved.has_copies = true;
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
  // ReLU's bits clear the same elements twice over, so the residual's gradient can stand in for the
  // given one. A norm on the shortcut keeps that same tensor, and then the two share it.
  static bool keeps_residual_gradient(const Saved& saved, const Wanted& wanted) {
    return wanted[kResidual] && is_gated(saved.activation) && !leaks(saved.activation);
  }

  // `grad`, or a copy if the node would keep what the program may still overwrite. Stock saves the
  // gradient that reaches a norm or a smooth activation, but not one that reaches ReLU or a scale.
  static Tensor safe_to_keep(const Tensor& grad, const Saved& saved, const Wanted& wanted) {
    const bool is_scaled = saved.weight.defined() && saved.weight.dim() == 2;
    const bool stock_saves_it =
        needs_argument(saved.activation) ||
        (saved.activation == kIdentity && saved.input.defined() && !is_scaled);
    const bool is_safe =
        stock_saves_it || keeps_residual_gradient(saved, wanted) ||
        (torch_private::is_plain_memory(grad) && torch_private::is_sole_reference(grad));
    return is_safe ? grad : own_copy(grad, "grad_output");
  }

  static variable_list forward(AutogradContext* ctx, Edge, Edge, Edge, Edge, Edge,
                               const Tensor& grad, const Saved& saved, const Wanted& wanted) {
    Gradients grads = saved.gradients(grad, wanted);
    const Keeping as_before{true, !saved.has_copies, true, false, saved.has_copies};
    Keeper::save(ctx, saved, saved, as_before, false,
                 keeps_residual_gradient(saved, wanted) ? grads[kResidual] : grad);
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
        "dnnl_norm::_norm_forward_into", t, s.inplace ? OptionalTensor(input) : std::nullopt, input,
        s.running_mean, s.running_var, update ? std::optional(s.momentum) : std::nullopt, s.counter,
        s.cumulative, for_backward);
    if (s.inplace) std::get<0>(results) = input;
    return results;
  }
  if (update) {
    return Operator<norm_update>::call("dnnl_norm::_norm_update", t, input, *s.running_mean,
                                       or_undefined(s.running_var), s.momentum, for_backward);
  }
  return Operator<norm_forward>::call("dnnl_norm::_norm_forward", t, input, s.running_mean,
                                      s.running_var, for_backward);
}

template <class Named>
struct NormFunction : torch::autograd::Function<Named> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* ctx, Edge input, Edge, Edge, Edge, Edge,
                        const Transform& t, const Settings& s, const Keeping& keeping,
                        ForwardResults* results) {
    // Without the input no gradient goes through the statistics, just as if they were frozen.
    Saved saved{t, *input, {}, {}, !s.training || !keeping.input};
    if (keeping.copies) {
      saved.weight = own_copy(t.weight, "weight");
      saved.bias = own_copy(t.bias, "bias");
      saved.slopes = own_copy(t.slopes, "negative_slope");
    }
    Tensor output;
    std::tie(output, saved.stats, saved.workspace) = run_forward(saved, *input, s, true);
    *results = {Tensor(), saved.stats, saved.workspace};
    if (s.inplace) ctx->mark_dirty({*input});
    // Backward is quickest in forward's layout. A hook may change the input's, or there is no
    // input.
    const bool knows_layout =
        !is_traced(output) || !(keeping.input || torch_private::has_symbolic_shape(output));
    if (saved.workspace.defined() && knows_layout) saved.strides = output.strides().vec();
    Keeper::save(ctx, saved, t, keeping, s.exact_hooks);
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
    const Tensor given = NormGradient::safe_to_keep(grad, saved, wanted);
    const variable_list list = record<NormGradient>(saved.input, saved, given, saved, wanted);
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

std::tuple<bool, bool, bool, bool, bool> norm_keeping(ActivationName activation, bool frozen,
                                                      Wanted wanted, bool slopes_are_cast) {
  const Keeping k = Keeping::choose(parse_activation(activation), frozen, wanted, slopes_are_cast);
  return {k.input, k.weight, k.residual, k.slopes, k.copies};
}

}  // namespace

ForwardResults differentiable_forward(const Transform& t, const Tensor& input, Settings s,
                                      bool for_backward) {
  for (const Tensor* each : {&input, &t.weight, &t.bias, &t.residual, &t.slopes}) {
    TORCH_CHECK_NOT_IMPLEMENTED(!has_tangent(*each),
                                "expected no forward-mode tangent: for those, call "
                                "the function in torch_dnnl_norm.functional");
  }
  const Wanted wanted{wants_grad(input), wants_grad(t.weight), wants_grad(t.bias),
                      wants_grad(t.residual), wants_grad(t.slopes)};
  const bool recording = wanted != Wanted{};
  Keeping keeping = Keeping::choose(t.activation, !s.training, wanted,
                                    t.slopes.defined() && t.slopes.dtype() != input.dtype());
  // The kernels take the shape of the bias's gradient from the bias, if it is one for each sample.
  keeping.copies = keeping.copies || (wanted[kBias] && t.bias.dim() == 2);
  s.inplace = s.inplace && !(recording && (keeping.input || s.training)) && !is_traced(input) &&
              can_overwrite(input, t, s, recording);
  if (!recording) return run_forward(t, input, s, for_backward);
  ForwardResults results;
  Tensor output = t.group_size ? record<GroupNormFunction>(input, t, t, s, keeping, &results)
                               : record<BatchNormFunction>(input, t, t, s, keeping, &results);
  std::get<0>(results) = std::move(output);
  return results;
}

// Keeping::choose, for Python.
TORCH_LIBRARY_FRAGMENT(dnnl_norm, m) {
  m.def(
      "_norm_keeping(str? activation, bool frozen, bool[6] wanted, bool slopes_are_cast) -> "
      "(bool, bool, bool, bool, bool)",
      norm_keeping);
}

TORCH_LIBRARY_IMPL(dnnl_norm, Autograd, m) {
  m.impl("_norm_forward", Operator<forward_with_autograd>::kernel);
  m.impl("_norm_update", Operator<update_with_autograd>::kernel);
}

}  // namespace dnnl_norm
