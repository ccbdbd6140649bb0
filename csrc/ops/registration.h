// Defines operators. Those whose names start with an underscore are private.
#pragma once

#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <string>
#include <utility>

#include "ops/pool/scope.h"

namespace dnnl_norm {

enum class Use { kAnywhere, kEagerOnly };

// Returns the operator's name.
inline std::string define(torch::Library& library, const std::string& schema, Use use) {
  std::vector<at::Tag> tags;
  if (use == Use::kAnywhere) tags.push_back(at::Tag::pt2_compliant_tag);
  library.def(schema.c_str(), std::as_const(tags));
  return schema.substr(0, schema.find('('));
}

enum class Derivative { kNone, kRegisteredApart };

// An operator that runs on the kernel libraries. Without a derivative, backward through it raises.
template <class Function>
void define_kernel(torch::Library& library, const std::string& schema, Function* function,
                   Derivative derivative = Derivative::kNone, Use use = Use::kAnywhere) {
  using Key = c10::DispatchKey;
  const std::string name = define(library, schema, use);
  library.impl(name.c_str(), torch::dispatch(Key::CPU, pool::in_scope(function)));
  library.impl(name.c_str(), torch::dispatch(Key::CUDA, function));
  if (use == Use::kAnywhere) library.impl(name.c_str(), torch::dispatch(Key::Meta, function));
  if (derivative == Derivative::kNone) {
    library.impl(name.c_str(),
                 torch::dispatch(Key::Autograd, torch::autograd::autogradNotImplementedFallback()));
  }
}

}  // namespace dnnl_norm
