#include "python/recompute/watcher.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/PyInterpreter.h>

namespace dnnl_norm::recompute {
namespace {

using torch_private::Interposed;

// Results so many times smaller than the smallest that is rebuilt can still be its operands.
constexpr int64_t kSmallerOperands = 16;

// The callback travels to autograd's and Gloo's threads, but this does not.
thread_local std::shared_ptr<Watcher> this_threads_watcher;

template <class Visit>
void for_each_tensor(c10::ArrayRef<c10::IValue> values, const Visit& visit) {
  for (const c10::IValue& value : values) {
    if (value.isTensor()) {
      if (value.toTensor().defined()) visit(value.toTensor());
    } else if (value.isList() && !value.isIntList()) {
      for_each_tensor(value.toListRef(), visit);
    }
  }
}

template <class Test>
bool any_tensor(c10::ArrayRef<c10::IValue> values, const Test& test) {
  bool found = false;
  for_each_tensor(values, [&](const Tensor& tensor) { found = found || test(tensor); });
  return found;
}

// TorchScript shows its whole stack, whose last entries are the operator's.
c10::ArrayRef<c10::IValue> last(c10::ArrayRef<c10::IValue> values, size_t count) {
  return values.slice(values.size() - std::min(count, values.size()));
}

// A norm of ours is rebuilt by normalizing with the statistics that it found, and updates none.
torch::jit::Stack with_given_statistics(const Operator& op, const torch::jit::Stack& arguments,
                                        const Tensor& returned_stats) {
  const c10::FunctionSchema& schema = op.handle.schema();
  const auto given = schema.argumentIndexWithName("stats");
  const Tensor& stats = given ? arguments[*given].toTensor() : returned_stats;
  if (!stats.defined()) return {};
  const Unwatched unwatched;
  torch::jit::Stack stack;
  for (const c10::Argument& argument : op.rebuilt_by->schema().arguments()) {
    const std::string& name = argument.name();
    if (name == "mean" || name == "variance") {
      stack.emplace_back(stats[name == "variance"]);
    } else if (name == "for_backward") {
      stack.emplace_back(false);
    } else {
      stack.push_back(arguments[schema.argumentIndexWithName(name).value()]);
    }
  }
  return stack;
}

}  // namespace

std::shared_ptr<Watcher> Watcher::start(pybind11::object ledger, pybind11::object unpack,
                                        pybind11::handle describe, int64_t smallest) {
  TORCH_CHECK(!current(), "this thread is being watched already");
  const auto watcher = std::make_shared<Watcher>();
  watcher->ledger_ = ledger;
  watcher->describe_ = describe;
  watcher->smallest_ = smallest;
  watcher->parameter_class_ = reinterpret_cast<PyTypeObject*>(
      pybind11::module_::import("torch.nn").attr("Parameter").ptr());
  watcher->hooks_.emplace(c10::SafePyObject(ledger.release().ptr(), getPyInterpreter()),
                          c10::SafePyObject(unpack.release().ptr(), getPyInterpreter()));
  watcher->callback_ = at::addThreadLocalCallback(at::RecordFunctionCallback(on_start, on_end)
                                                      .needsInputs(true)
                                                      .needsOutputs(true)
                                                      .scopes({at::RecordScope::FUNCTION}));
  if (this_threads_watcher) this_threads_watcher->dismantle();
  return this_threads_watcher = watcher;
}

// A block within a generator may be closed on any thread and at any time, even by the garbage
// collector during one of our callbacks. Then the next operator of its own thread dismantles it.
void Watcher::stop() {
  if (is_stopped_.exchange(true)) return;
  ledger_ = {};
  if (this_threads_watcher.get() != this) return;
  if (is_idle()) dismantle();
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void Watcher::dismantle() {
  const std::shared_ptr<Watcher> self = std::move(this_threads_watcher);
  at::removeCallback(callback_);
  for (const auto& [storage, values] : tracked_) values->stop_guarding();
  if (!is_idle()) return;
  tracked_.clear();
  hooks_.reset();
}

Watcher* Watcher::current() {
  Watcher* const watcher = this_threads_watcher.get();
  return watcher && !watcher->is_stopped_ ? watcher : nullptr;
}

// Torch swallows what a callback throws, so it is thrown at the next save, or at the block's end.
template <class Work>
void Watcher::deferring_errors(const Work& work) {
  ++callbacks_running_;
  try {
    work();
  } catch (...) {
    if (!error_) error_ = std::current_exception();
  }
  --callbacks_running_;
}

std::unique_ptr<at::ObserverContext> Watcher::on_start(const at::RecordFunction& function) {
  const std::shared_ptr<Watcher> watcher = this_threads_watcher;
  if (!watcher || Unwatched::is_active()) return nullptr;
  if (!watcher->is_stopped_) {
    watcher->deferring_errors([&] { watcher->enter(function); });
  } else if (watcher->is_idle()) {
    watcher->dismantle();
  }
  return nullptr;
}

void Watcher::on_end(const at::RecordFunction& function, at::ObserverContext*) {
  const Watcher* const peek = this_threads_watcher.get();
  if (!peek || peek->frames_.empty() || peek->frames_.back().id != &function) return;
  const std::shared_ptr<Watcher> watcher = this_threads_watcher;
  watcher->deferring_errors([&] { watcher->leave(function.outputs()); });
}

void Watcher::enter(const at::RecordFunction& function) {
  const auto expose_all = [&](c10::ArrayRef<c10::IValue> values) {
    for_each_tensor(values, [&](const Tensor& tensor) { expose(tensor); });
  };
  const Operator* op = nullptr;
  deferring_errors([&] { op = Operator::of(function, describe_); });
  if (!op) {
    // A foreign operator may write at any later time, as a collective does. A custom Function can
    // write only through operators or a pointer, and a tripwire sees the pointer.
    const bool may_write_unseen = !torch_private::kHasTripwires && !is_within_ours();
    if (may_write_unseen || function.operator_name()) expose_all(function.inputs());
    return;
  }
  if (!has_met_parameter_) look_for_parameter(function.inputs());
  // Autograd's thread has the callback twice if it enters a block while serving another.
  if (op->role == Role::kIgnored || (!frames_.empty() && frames_.back().id == &function)) return;
  const auto arguments = last(function.inputs(), op->argument_count());
  if (op->role == Role::kExposes) return expose_all(arguments);
  if (op->role == Role::kReplacesData) {
    const Tensor& tensor = arguments[0].toTensor();
    if (const auto values = values_of(tensor)) values->before_data_is_replaced(tensor);
    return;
  }
  const Interposed interposed = torch_private::interposed();
  const bool is_inner = is_within_kernel();
  const bool runs_kernel = op->role == Role::kKernel && !is_inner &&
                           interposed == Interposed::kNothing &&
                           !any_tensor(arguments, torch_private::is_dispatched_in_python);
  if (op->role == Role::kKernel && !runs_kernel) {
    for (const size_t place : op->written) expose_all(arguments[place]);
  }
  if (is_inner) return;  // A kernel also writes through pointers to what it makes for itself.

  const bool is_recorded = interposed != Interposed::kTransformOrTracer && is_recording();
  Frame& frame = frames_.emplace_back(Frame{&function, op, arguments.vec()});
  frame.is_ours = op->role == Role::kOurs && is_recorded;
  frame.runs_kernel = runs_kernel;
  frame.is_recorded = is_recorded;
  frame.pushed_hooks = is_recorded && !hooks_->are_pushed() && wants_hooks(frame);
  if (frame.pushed_hooks) hooks_->push();
  if (runs_kernel) enter_kernel(frame);
}

// The ledger is told of the first parameter's storage, which stands for the model that is running.
void Watcher::look_for_parameter(c10::ArrayRef<c10::IValue> arguments) {
  for_each_tensor(arguments, [&](const Tensor& tensor) {
    PyObject* const object = torch_private::python_object_of(tensor);
    if (has_met_parameter_ || !object || !is_plain(tensor)) return;
    if (!PyObject_TypeCheck(object, parameter_class_)) return;
    has_met_parameter_ = true;
    const pybind11::gil_scoped_acquire gil;
    if (ledger_) ledger_.attr("meet_parameter")(tensor.storage());
  });
}

void Watcher::enter_kernel(Frame& frame) {
  for (const size_t place : frame.op->written) {
    for_each_tensor(frame.arguments[place], [&](const Tensor& tensor) {
      std::shared_ptr<Values> values = values_of(tensor);
      expose(tensor);
      if (values)
        frame.writes.push_back({tensor, std::move(values), torch_private::Version(tensor)});
    });
  }
  for_each_tensor(frame.arguments, [&](const Tensor& tensor) {
    if (std::shared_ptr<Values> values = values_of(tensor)) {
      values->begin_reading();
      frame.reads.push_back(std::move(values));
    }
  });
}

void Watcher::leave(c10::ArrayRef<c10::IValue> results) {
  Frame& frame = frames_.back();
  const auto close = c10::make_scope_exit([&] {
    for (const auto& values : frame.reads) values->end_reading();
    if (frame.pushed_hooks) hooks_->pop();
    frames_.pop_back();
  });
  if (frame.runs_kernel && frame.is_recorded) {
    note_results(frame, last(results, frame.op->result_count()));
  }
}

// There are no `results` if the operator has raised.
void Watcher::note_results(Frame& frame, c10::ArrayRef<c10::IValue> results) {
  if (results.empty()) return;
  const auto tensor_at = [&](size_t place) {
    return place < results.size() && results[place].isTensor() ? results[place].toTensor()
                                                               : Tensor();
  };
  // Our norms return no output when they write over their first argument.
  Tensor first = tensor_at(0);
  if (!first.defined() && frame.op->is_our_norm) first = frame.arguments[0].toTensor();
  const bool is_written = !frame.writes.empty() && first.is_same(frame.writes[0].tensor);
  // Under autocast, an operator calls itself with other operands. That call has made the result.
  const bool is_own = is_written ? !values_of(first) : is_new(frame, first);
  renew_written(frame);
  for_each_tensor(results, [&](const Tensor& result) {
    if (is_new(frame, result)) track(result);
  });
  if (is_own) offer(frame, first, tensor_at(1));
}

// Only the operator has had a pointer to what it wrote, so the new values can be watched too.
void Watcher::renew_written(Frame& frame) {
  for (const Write& write : frame.writes) {
    const bool is_same_memory = is_plain(write.tensor) && write.before->lives_in(write.tensor);
    if (is_same_memory && !values_of(write.tensor)) track(write.tensor);
  }
}

void Watcher::offer(Frame& frame, const Tensor& result, const Tensor& stats) {
  const Operator& op = *frame.op;
  const std::shared_ptr<Values> values = values_of(result);
  if (std::exchange(frame.has_offered, true) || !op.is_offered || !values) return;
  if (values->size() < smallest_ || !View(result).fills(values->size())) return;
  Offered call{&op, frame.arguments, values};
  if (op.rebuilt_by) {
    // A result that no gradient depends on is seldom saved, unless it comes from a mask.
    const bool may_be_saved = any_tensor(frame.arguments, [&](const Tensor& tensor) {
      const auto read = values_read(frame, tensor);
      return tensor.requires_grad() || (read && read->is_known_to_python);
    });
    const bool is_unusual = any_tensor(frame.arguments, [&](const Tensor& tensor) {
      return !is_plain(tensor) ||
             (tensor.device() != result.device() && !torch_private::is_wrapped_number(tensor));
    });
    if (!may_be_saved || is_unusual) return;
    torch::jit::Stack arguments =
        op.is_our_norm ? with_given_statistics(op, frame.arguments, stats) : frame.arguments;
    if (arguments.empty()) return;
    call.recorded = std::make_shared<RecordedCall>(op, std::move(arguments), result, call.operands);
    for (const Tensor& operand : call.operands) {
      call.operand_values.push_back(values_read(frame, operand));
    }
  }
  values->is_known_to_python = true;
  const pybind11::gil_scoped_acquire gil;
  if (ledger_) ledger_.attr("offer")(std::move(call), View(result));
}

Saving Watcher::saving(const Tensor& tensor) {
  // Autograd's threads may have been handed the hooks, by a backward pass within an operator.
  if (current() != this || frames_.empty()) return {nullptr, {}, std::nullopt, tensor, nullptr};
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  Frame& frame = frames_.back();
  std::optional<size_t> argument;
  for (size_t place = frame.arguments.size(); place-- > 0;) {
    const auto is_it = [&](const Tensor& each) { return each.is_same(tensor); };
    if (any_tensor(frame.arguments[place], is_it)) argument = place;
  }
  // Autograd saves an operator's results before the operator ends.
  if (frame.runs_kernel && frame.is_recorded) {
    const bool is_written = !frame.writes.empty() && frame.writes[0].tensor.is_same(tensor) &&
                            frame.writes[0].version.has_changed() && !values_of(tensor);
    const bool is_made = is_new(frame, tensor);
    if (is_written) renew_written(frame);
    if (is_made) track(tensor);
    if (is_written || (is_made && tensor.requires_grad() && tensor.output_nr() == 0)) {
      offer(frame, tensor, {});
    }
  }
  // An argument that the kernel has written over is its result.
  if (argument && frame.op && frame.op->role == Role::kKernel && frame.op->writes(*argument)) {
    argument.reset();
  }
  return {frame.op, frame.arguments, argument, tensor,
          is_plain(tensor) ? values_of(tensor) : nullptr};
}

pybind11::object Watcher::call_as_ours(pybind11::handle function, const pybind11::args& arguments) {
  if (torch_private::interposed() == Interposed::kTransformOrTracer || !is_recording()) {
    return function(*arguments);
  }
  const std::shared_ptr<Watcher> self = shared_from_this();
  Frame& frame = frames_.emplace_back(Frame{this, nullptr});
  frame.is_ours = true;
  frame.pushed_hooks = !hooks_->are_pushed();
  if (frame.pushed_hooks) hooks_->push();
  const auto close = c10::make_scope_exit([&] { leave({}); });
  return function(*arguments);
}

// Our autograd nodes run their kernels with gradients off, as any custom Function does.
bool Watcher::is_recording() const {
  return (c10::GradMode::is_enabled() || is_within_ours()) && !c10::InferenceMode::is_enabled() &&
         hooks_->would_be_innermost();
}

bool Watcher::is_within_ours() const {
  return std::any_of(frames_.begin(), frames_.end(), std::mem_fn(&Frame::is_ours));
}

bool Watcher::is_within_kernel() const {
  return !frames_.empty() && frames_.back().runs_kernel && torch_private::is_below_autograd();
}

bool Watcher::is_large(const Tensor& tensor) const {
  return is_plain(tensor) && static_cast<int64_t>(tensor.nbytes()) >= smallest_;
}

// Autograd saves what is small, and what we know nothing of, by itself.
bool Watcher::wants_hooks(const Frame& frame) const {
  const Operator& op = *frame.op;
  // These may save a result as large as their first argument, wherever that came from.
  const bool goes_by_first = op.saves_little || (op.is_offered && !op.is_product);
  const auto is_large_tensor = [&](const Tensor& tensor) { return is_large(tensor); };
  if (goes_by_first && any_tensor(frame.arguments[0], is_large_tensor)) return true;
  return any_tensor(frame.arguments, [&](const Tensor& tensor) {
    const auto values = values_of(tensor);
    return values && values->size() >= smallest_;
  });
}

// Null unless every write to the storage has been seen, and none is under way.
std::shared_ptr<Values> Watcher::values_of(const Tensor& tensor) const {
  const auto found = tracked_.find(torch_private::storage_of(tensor));
  return found != tracked_.end() && found->second->is_current() ? found->second : nullptr;
}

// The values that the operator of `frame` found in its argument `tensor`.
std::shared_ptr<Values> Watcher::values_read(const Frame& frame, const Tensor& tensor) const {
  for (const auto& values : frame.reads) {
    if (values->lives_in(tensor)) return values;
  }
  for (const Write& write : frame.writes) {
    if (write.before->lives_in(tensor)) return write.before;
  }
  // Autograd clones the argument of an in-place operator if backward needs what is overwritten.
  if (frame.op->is_clone && frames_.size() > 1) {
    for (const Write& write : frames_[frames_.size() - 2].writes) {
      if (write.tensor.is_same(tensor) && !write.version.has_changed()) return write.before;
    }
  }
  return nullptr;
}

// Whether the operator has made the memory of `tensor`, so that nobody has a pointer to it yet.
bool Watcher::is_new(const Frame& frame, const Tensor& tensor) const {
  if (!is_plain(tensor)) return false;
  c10::StorageImpl* const storage = torch_private::storage_of(tensor);
  const int64_t size = storage->nbytes();
  const auto is_on_it = [&](const Tensor& each) {
    return torch_private::storage_of(each) == storage;
  };
  return size > 0 && size * kSmallerOperands >= smallest_ && !tracked_.count(storage) &&
         torch_private::has_storage_to_itself(tensor) && !any_tensor(frame.arguments, is_on_it);
}

void Watcher::track(const Tensor& tensor) {
  if (tracked_.size() >= sweep_at_) {
    for (auto entry = tracked_.begin(); entry != tracked_.end();) {
      entry = entry->second->is_freed() ? tracked_.erase(entry) : std::next(entry);
    }
    sweep_at_ = 2 * tracked_.size() + 64;
  }
  std::shared_ptr<Values>& values = tracked_[torch_private::storage_of(tensor)];
  if (values) values->end();
  values = std::make_shared<Values>(tensor);
  values->guard();
}

void Watcher::expose(const Tensor& tensor) {
  const auto found = tracked_.find(torch_private::storage_of(tensor));
  if (found != tracked_.end()) found->second->end();
}

}  // namespace dnnl_norm::recompute
