// When the pool serves a thread, and when a step ends. _core/pool.py opens the other scopes.
#pragma once

#include <utility>

namespace dnnl_norm::pool {

// Whether this thread is in a scope, or in the backward pass of one.
bool is_serving();

// For a forked child, which may never return through the scopes that it was born in.
void leave_all_scopes();

// The scope of one call of an operator.
class OperatorScope {
 public:
  OperatorScope();
  ~OperatorScope();
  OperatorScope(const OperatorScope&) = delete;
};

template <class Result, class... Args>
auto in_scope(Result (*kernel)(Args...)) {
  return [kernel](Args... args) -> Result {
    const OperatorScope scope;
    return kernel(std::forward<Args>(args)...);
  };
}

}  // namespace dnnl_norm::pool
