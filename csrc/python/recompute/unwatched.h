// Keeps the work of `recompute` itself from the watcher and from the program.
#pragma once

#include <utility>

#include "ops/torch_private.h"

namespace dnnl_norm::recompute {

// While one of these lives, this thread's operators only run their kernels, and nobody watches.
class Unwatched {
 public:
  Unwatched() : was_active_(std::exchange(is_active_, true)) {}
  ~Unwatched() { is_active_ = was_active_; }
  static bool is_active() { return is_active_; }

 private:
  static inline thread_local bool is_active_ = false;
  const bool was_active_;
  const torch_private::OnlyKernels only_kernels_;
};

}  // namespace dnnl_norm::recompute
