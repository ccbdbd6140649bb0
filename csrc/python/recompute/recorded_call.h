// A call that has been recorded, so that backward can make it again with the same bits.
#pragma once

#include <cfenv>

#include "python/recompute/operator.h"
#include "python/recompute/view.h"

namespace dnnl_norm::recompute {

// What a kernel's bits depend on in the thread that runs it.
struct ThreadSettings {
  int threads;  // They decide where a loop's vectorized part ends, and the order of a sum.
  std::fenv_t floating_point;  // For torch.set_flush_denormal.
  std::optional<at::ScalarType> autocast;
  bool grad_mode;  // A convolution picks its algorithm by whether it will be differentiated.

  explicit ThreadSettings(at::DeviceType device);
};

class RecordedCall {
 public:
  // A tensor among the arguments, which is left out until the call is made again.
  struct Gap {
    size_t argument;
    std::optional<size_t> item;  // Within a list.
    View view;
    bool is_written;
  };

  // Takes the tensors out of `arguments`, which are those of `op.rebuilt_by`, and lists them.
  RecordedCall(const Operator& op, torch::jit::Stack arguments, const Tensor& result,
               std::vector<Tensor>& operands);

  const std::vector<Gap>& gaps() const { return gaps_; }
  const View& result() const { return result_; }
  // It writes over an operand only if no other tensor shares that one's memory.
  Tensor run(std::vector<Tensor> operands) const;

 private:
  bool would_promote_differently() const;

  const Operator& op_;
  torch::jit::Stack arguments_;
  std::vector<Gap> gaps_;
  const View result_;
  const ThreadSettings settings_;
  const at::ScalarType default_type_ = c10::get_default_dtype_as_scalartype();
};

}  // namespace dnnl_norm::recompute
