// When the pool serves a thread. See NOTE [The pool] in allocator.h. _core/pool.py opens the scopes
// of models and of `recompute` blocks.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <type_traits>
#include <utility>

namespace dnnl_norm::pool {

// Whether this thread is in a scope, or in a backward pass that is already known to belong to one.
bool is_in_scope();

// The same, but it also looks at whether a new backward pass belongs to the thread's last scope.
bool is_serving();

// For a forked child, which may never return through the scopes that it was born in.
void leave_all_scopes();

// The scope of one call of an operator. `caller` is any number that stands for the layer.
class OperatorScope {
 public:
  explicit OperatorScope(uintptr_t caller);
  ~OperatorScope();
  OperatorScope(const OperatorScope&) = delete;
};

// Tells the layers of a model apart, so that one call of the model is not taken for many steps. A
// layer is known by its last vector, such as its bias. One without any is known by its input's
// size.
template <class... Args>
uintptr_t layer_of(const Args&... args) {
  uintptr_t vector = 0, size = 0;
  const auto look_at = [&](const auto& argument) {
    using Argument = std::decay_t<decltype(argument)>;
    if constexpr (std::is_same_v<Argument, at::Tensor>) {
      if (!size && argument.defined()) size = argument.numel();
    } else if constexpr (std::is_same_v<Argument, std::optional<at::Tensor>>) {
      if (argument && argument->defined() && argument->dim() == 1) {
        vector = reinterpret_cast<uintptr_t>(argument->unsafeGetTensorImpl());
      }
    }
  };
  (look_at(args), ...);
  return vector ? vector : size;
}

template <class Result, class... Args>
auto in_scope(Result (*kernel)(Args...)) {
  return [kernel](Args... args) -> Result {
    const OperatorScope scope(reinterpret_cast<uintptr_t>(kernel) + layer_of(args...));
    return kernel(std::forward<Args>(args)...);
  };
}

}  // namespace dnnl_norm::pool
