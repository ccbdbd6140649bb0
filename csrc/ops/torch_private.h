// All that the operator layer knows of torch's internals. A new release of torch may change any of
// it, and this is then the one file to mend.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include "ops/tensor.h"

namespace dnnl_norm::torch_private {

// Tensors.

inline bool has_symbolic_shape(const Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

// Whether forward-mode AD follows the tensor.
inline bool has_tangent(const Tensor& tensor) {
  return tensor.defined() && tensor._fw_grad(0).defined();
}

// Tells autograd that the tensor has changed in place.
inline void advance_version(const Tensor& tensor) { tensor.unsafeGetTensorImpl()->bump_version(); }

// Whether the tensor's values are simply the bytes in its storage.
inline bool has_only_bytes(const Tensor& tensor) {
  return (tensor.key_set() & at::kTensorSubclassLike).empty() && tensor.has_storage() &&
         !tensor.is_neg() && !tensor._is_zerotensor();
}

// The same, and no dispatch mode could take them for anything else.
inline bool is_plain_memory(const Tensor& tensor) {
  return has_only_bytes(tensor) && !c10::impl::dispatch_mode_enabled();
}

// Whether no other tensor shares the storage, and its memory is not borrowed: from NumPy, from
// another process, or from a copy-on-write twin.
inline bool has_storage_to_itself(const Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  return storage.use_count() == 1 && storage.resizable() && storage.allocator() &&
         storage.data_ptr().get_deleter() == storage.allocator()->raw_deleter();
}

// Whether the caller's reference is the only way to the tensor's memory. A Python object counts as
// another.
inline bool is_sole_reference(const Tensor& tensor) {
  return tensor.use_count() == 1 && tensor.weak_use_count() == 1 && has_storage_to_itself(tensor);
}

// A contiguous CPU tensor, made without the dispatcher. No mode or profiler sees the call.
inline Tensor empty_on_cpu(at::IntArrayRef sizes, at::ScalarType type) {
  return at::detail::empty_cpu(sizes, type);
}

// Modes, transforms and tracers.

// Whether calls on `tensor` are being written into a graph, which may later run on other tensors.
inline bool is_traced(const Tensor& tensor) {
  using c10::impl::TorchDispatchModeKey, c10::impl::TorchDispatchModeTLS;
  return tensor.key_set().has_any(c10::python_ks) ||
         tensor.key_set().has(c10::DispatchKey::Functionalize) ||
         TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::PROXY).has_value();
}

// Whether vmap or another transform of torch.func follows the tensor, or is active.
inline bool is_transformed(const Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kWrappers{Key::Batched, Key::FuncTorchBatched,
                                          Key::FuncTorchGradWrapper};
  return tensor.key_set().has_any(kWrappers) ||
         c10::impl::tls_is_dispatch_key_included(Key::FuncTorchDynamicLayerFrontMode);
}

// Whether no function mode, dispatch mode, transform or tracer is active on this thread.
inline bool is_plain_eager() {
  return c10::default_included_set.isSupersetOf(
             c10::impl::tls_local_dispatch_key_set().included_) &&
         !at::impl::torch_function_mode_enabled();
}

// Autograd.

// While one of these lives, autograd records no operator and advances no version.
using BelowAutograd = at::AutoDispatchBelowADInplaceOrView;

// Sends the gradient of the new tensor `copy` where that of `original` goes, with no node between.
inline void share_gradient_edge(const Tensor& copy, const Tensor& original) {
  torch::autograd::impl::set_gradient_edge(copy, torch::autograd::impl::gradient_edge(original));
}

// Of the backward pass that this thread is running: its number, whether it retains the graph, and
// its nodes, which may be null.
inline int backward_pass_id() { return torch::autograd::get_current_graph_task_id(); }
inline bool backward_retains_graph() {
  return torch::autograd::get_current_graph_task_keep_graph();
}
inline const auto* backward_nodes() {
  return torch::autograd::get_current_graph_task_nodes_in_graph();
}

// Devices.

// The cudaStream_t of this thread's current stream. It needs no CUDA header.
inline void* current_cuda_stream(c10::Device device) {
  return c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(device).native_handle();
}

// What `recompute` needs to watch operators without being seen.

// A tripwire is a function that a storage calls before it next hands out a pointer that can write.
// Torch calls it a materializer, and has had them since 2.13.
template <class Storage, class = void>
constexpr bool kTakesTripwire = false;
template <class Storage>
constexpr bool kTakesTripwire<Storage, std::void_t<decltype(&Storage::set_materializer)>> = true;
constexpr bool kHasTripwires = kTakesTripwire<c10::StorageImpl>;

// False if the storage is taken by another materializer, such as that of copy-on-write.
template <class Storage>
bool set_tripwire(Storage& storage, void (*tripped)(c10::StorageImpl*)) {
  if constexpr (kTakesTripwire<Storage>) {
    if (storage.has_materializer()) return false;
    storage.set_materializer(tripped);
  }
  return true;
}

template <class Storage>
void clear_tripwire(Storage& storage) {
  if constexpr (kTakesTripwire<Storage>) storage.clear_materializer();
}

// What owns the storage's memory. Asking for it this way trips no wire.
inline c10::DataPtr& owner_of_memory(c10::StorageImpl& storage) {
  return storage._mutable_data_ptr_no_checks();
}

inline c10::StorageImpl* storage_of(const Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

// A tensor on `storage` that shares no version counter, made without the dispatcher.
inline Tensor tensor_on(c10::Storage storage, at::ScalarType type, at::IntArrayRef sizes,
                        at::IntArrayRef strides, int64_t offset) {
  const c10::InferenceMode normal_tensors(false);
  const c10::DispatchKeySet keys(c10::computeDispatchKey(type, at::kStrided, storage.device()));
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                           c10::scalarTypeToTypeMeta(type));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

// Whether it stands for a Python number, which takes no part in choosing a result's type.
inline bool is_wrapped_number(const Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

// Null if Python has never had the tensor.
inline PyObject* python_object_of(const Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
}

inline bool is_dispatched_in_python(const Tensor& tensor) {
  return tensor.key_set().has_any(c10::python_ks);
}

// A tensor's version counter, which can be kept without keeping the tensor's memory.
class Version {
 public:
  explicit Version(const Tensor& tensor)
      : counter_(tensor.unsafeGetTensorImpl()->version_counter()), expected_(current()) {}

  uint32_t expected() const { return expected_; }
  uint32_t current() const { return counter_.enabled() ? counter_.current_version() : 0; }
  bool has_changed() const { return current() != expected_; }
  void share_with(const Tensor& tensor) const {
    if (counter_.enabled()) tensor.unsafeGetTensorImpl()->set_version_counter(counter_);
  }

 private:
  c10::VariableVersion counter_;
  uint32_t expected_;
};

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

// A storage's Python object lives as long as the storage, and counts only if the program has it.
inline int64_t references_to(const WeakStorage& storage) {
  return storage.use_count() - storage._unsafe_get_target()->pyobj_slot()->has_unique_reference();
}

inline WeakTensor weak_tensor(const Tensor& tensor) { return WeakTensor(tensor.getIntrusivePtr()); }
inline bool refers_to(const WeakTensor& weak, const Tensor& tensor) {
  return weak._unsafe_get_target() == tensor.unsafeGetTensorImpl();
}

// What stands between a call on this thread and its kernel, beside autograd and autocast.
enum class Interposed { kNothing, kDispatchMode, kTransformOrTracer };

inline Interposed interposed() {
  const c10::DispatchKeySet keys = c10::impl::tls_local_dispatch_key_set().included_;
  if (c10::default_included_set.isSupersetOf(keys)) return Interposed::kNothing;
  return (c10::default_included_set | c10::python_ks).isSupersetOf(keys)
             ? Interposed::kDispatchMode
             : Interposed::kTransformOrTracer;
}

inline bool is_below_autograd() {
  return c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality);
}

// While one of these lives, calls go straight to their kernels: past autograd, autocast, every
// mode, transform and tracer.
class OnlyKernels {
 public:
  OnlyKernels() { at::impl::PythonTorchFunctionTLS::set_disabled_state(at::impl::ALL_DISABLED); }
  ~OnlyKernels() { at::impl::PythonTorchFunctionTLS::set_disabled_state(functions_); }

 private:
  const at::impl::TorchFunctionDisabledState functions_ =
      at::impl::PythonTorchFunctionTLS::get_disabled_state();
  const c10::InferenceMode normal_tensors_{false};
  const c10::AutoGradMode no_grad_{false};
  const c10::impl::ForceDispatchKeyGuard keys_{
      c10::default_included_set, c10::default_excluded_set | c10::python_ks |
                                     c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

// A pair of saved-tensor hooks that goes on and off this thread's stack without needing the GIL.
class SavedTensorHooks {
 public:
  SavedTensorHooks(c10::SafePyObject pack, c10::SafePyObject unpack)
      : depth_(state().stack.size()) {
    at::SavedTensorDefaultHooks::lazy_initialize();
    idle_.emplace(std::move(pack), std::move(unpack));
  }

  bool are_pushed() const { return !idle_; }

  // Whether hooks are allowed, and the program has pushed none since these were made.
  bool would_be_innermost() const {
    const auto& now = state();
    return !now.disabled_error_message && !now.is_tracing &&
           now.stack.size() == depth_ + are_pushed();
  }

  void push() {
    at::SavedTensorDefaultHooks::push_hooks(std::move(idle_->first), std::move(idle_->second));
    idle_.reset();
    are_ours_pushed_ = true;
  }

  void pop() {
    idle_.emplace(at::SavedTensorDefaultHooks::pop_hooks());
    are_ours_pushed_ = false;
  }

  // Whether a tensor that is saved now goes to any hooks of the program's.
  static bool program_has_any() {
    return !state().is_tracing && state().stack.size() > are_ours_pushed_;
  }

 private:
  static const at::impl::SavedTensorDefaultHooksTLS& state() {
    return at::SavedTensorDefaultHooks::get_tls_state();
  }

  static inline thread_local bool are_ours_pushed_ = false;
  size_t depth_;
  std::optional<std::pair<c10::SafePyObject, c10::SafePyObject>> idle_;
};

}  // namespace dnnl_norm::torch_private
