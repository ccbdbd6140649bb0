// Watches one thread's operators for a recompute block. See NOTE [A tensor's life under recompute]
// in _recompute/__init__.py.
#pragma once

#include <deque>
#include <unordered_map>

#include "python/recompute/recorded_call.h"
#include "python/recompute/values.h"

namespace dnnl_norm::recompute {

// A cheap call whose large result autograd has yet to save.
struct Offered {
  const Operator* op;
  torch::jit::Stack arguments;
  std::shared_ptr<Values> result;
  std::shared_ptr<RecordedCall> recorded;
  std::vector<Tensor> operands;
  std::vector<std::shared_ptr<Values>> operand_values;  // Null where they were not being watched.
};

// A tensor that autograd is saving.
struct Saving {
  const Operator* op;  // Null within SyncBatchNorm's Function.
  torch::jit::Stack arguments;
  std::optional<size_t> argument;  // Its place among those, unless the operator made it.
  Tensor tensor;
  std::shared_ptr<Values> values;
};

class Watcher : public std::enable_shared_from_this<Watcher> {
 public:
  // `ledger` is the pack hook, and is also told of offers. `describe` gives an operator's facts.
  static std::shared_ptr<Watcher> start(pybind11::object ledger, pybind11::object unpack,
                                        pybind11::handle describe, int64_t smallest);
  // Raises what Python raised within a callback, such as a KeyboardInterrupt.
  void stop();
  // This thread's, or null.
  static Watcher* current();

  // For the pack hook.
  Saving saving(const Tensor& tensor);
  // Calls `function` as if it were an operator of ours, so that what it saves goes to the ledger.
  pybind11::object call_as_ours(pybind11::handle function, const pybind11::args& arguments);

 private:
  struct Write {
    Tensor tensor;
    std::shared_ptr<Values> before;
    torch_private::Version version;
  };

  // An operator that has started and not ended.
  struct Frame {
    const void* id;
    const Operator* op;
    torch::jit::Stack arguments = {};
    c10::SmallVector<std::shared_ptr<Values>, 2> reads = {};
    c10::SmallVector<Write, 1> writes = {};
    bool is_ours = false, pushed_hooks = false;
    bool runs_kernel = false;  // No mode, subclass or transform stands in for the kernel.
    bool is_recorded = false;  // Autograd may save its results, through our hooks.
    bool has_offered = false;
  };

  static std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& function);
  static void on_end(const at::RecordFunction& function, at::ObserverContext*);
  template <class Work>
  void deferring_errors(const Work& work);

  bool is_idle() const { return frames_.empty() && callbacks_running_ == 0; }
  void dismantle();

  void enter(const at::RecordFunction& function);
  void enter_kernel(Frame& frame);
  void look_for_parameter(c10::ArrayRef<c10::IValue> arguments);
  void leave(c10::ArrayRef<c10::IValue> results);
  void note_results(Frame& frame, c10::ArrayRef<c10::IValue> results);
  void renew_written(Frame& frame);
  void offer(Frame& frame, const Tensor& result, const Tensor& stats);

  bool is_recording() const;
  bool is_within_ours() const;
  bool is_within_kernel() const;
  bool is_large(const Tensor& tensor) const;
  bool wants_hooks(const Frame& frame) const;
  std::shared_ptr<Values> values_of(const Tensor& tensor) const;
  std::shared_ptr<Values> values_read(const Frame& frame, const Tensor& tensor) const;
  bool is_new(const Frame& frame, const Tensor& tensor) const;
  void track(const Tensor& tensor);
  void expose(const Tensor& tensor);

  pybind11::object ledger_;
  pybind11::handle describe_;
  int64_t smallest_ = 0;
  PyTypeObject* parameter_class_ = nullptr;
  bool has_met_parameter_ = false;
  at::CallbackHandle callback_ = 0;
  std::atomic<bool> is_stopped_ = false;
  std::optional<torch_private::SavedTensorHooks> hooks_;
  std::deque<Frame> frames_;  // A deque, since a frame is in use while later ones come and go.
  std::unordered_map<c10::StorageImpl*, std::shared_ptr<Values>> tracked_;
  int callbacks_running_ = 0;
  size_t sweep_at_ = 0;
  std::exception_ptr error_;
};

}  // namespace dnnl_norm::recompute
