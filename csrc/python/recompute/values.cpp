#include "python/recompute/values.h"

#include <unordered_map>

namespace dnnl_norm::recompute {
namespace {

// A tripwire is a bare function, so it finds its Values here.
struct Guarded {
  std::mutex mutex;
  std::unordered_map<c10::StorageImpl*, std::weak_ptr<Values>> values;
};

Guarded& guarded() {
  static Guarded* const all = new Guarded;  // Tensors can outlive static destructors.
  return *all;
}

void tripped(c10::StorageImpl* storage) {
  std::shared_ptr<Values> values;
  {
    const std::lock_guard lock(guarded().mutex);
    const auto found = guarded().values.find(storage);
    if (found != guarded().values.end()) values = found->second.lock();
  }
  if (values) values->end();
}

}  // namespace

// Taking or dropping one of the last two references to a storage can take the GIL. So each function
// below has a reference of its own for as long as it has the mutex.

Values::Values(const Tensor& tensor)
    : storage_(tensor.storage().getWeakStorageImpl()),
      address_(torch_private::storage_of(tensor)),
      memory_(tensor.storage().data()),
      size_(tensor.storage().nbytes()),
      version_(tensor) {}

Values::~Values() { stop_guarding(); }

bool Values::is_current() const {
  // NumPy's arrays make a storage unresizable. Without a tripwire, the version is the only sign of
  // a write from another thread.
  return !has_ended_ && !is_freed() && address_->resizable() && !was_resized() &&
         (torch_private::kHasTripwires || !version_.has_changed());
}

// `UntypedStorage.resize_` is the one write that trips no wire.
bool Values::was_resized() const {
  return static_cast<int64_t>(address_->nbytes()) < size_ || address_->data() != memory_;
}

bool Values::is_reachable() const {
  const c10::Storage storage = strong();
  const std::lock_guard lock(mutex_);
  const auto is_ours = [](const Hold* hold) { return hold->storage_ && !hold->is_copy_; };
  return storage && torch_private::references_to(storage_) >
                        1 + std::count_if(holds_.begin(), holds_.end(), is_ours);
}

void Values::guard() {
  {
    const std::lock_guard lock(guarded().mutex);
    guarded().values[address_] = weak_from_this();
  }
  is_guarded_ = true;
  set_wire();
}

void Values::set_wire() {
  {
    const std::lock_guard lock(mutex_);
    if (!is_guarded_ || is_wired_ || readers_) return;
    if ((is_wired_ = torch_private::set_tripwire(*address_, tripped))) return take_custody();
  }
  end();
}

void Values::clear_wire() {
  if (!std::exchange(is_wired_, false) || is_freed()) return;
  give_up_custody();
  torch_private::clear_tripwire(*address_);
}

void Values::take_custody() {
  const auto needs_it = [](const Hold* hold) { return hold->is_private_ && !hold->is_copy_; };
  if (!is_wired_ || custodian_ || is_freed() || was_resized()) return;
  if (std::none_of(holds_.begin(), holds_.end(), needs_it)) return;
  c10::DataPtr& owner = torch_private::owner_of_memory(*address_);
  custodian_ = new Custodian{std::move(owner), weak_from_this()};
  owner = {custodian_->memory.get(), custodian_, on_released, custodian_->memory.device()};
}

void Values::give_up_custody() {
  c10::DataPtr& owner = torch_private::owner_of_memory(*address_);
  Custodian* const ours = std::exchange(custodian_, nullptr);
  if (!ours || owner.get_context() != ours) return;
  const std::unique_ptr<Custodian> custodian(static_cast<Custodian*>(owner.release_context()));
  owner = std::move(custodian->memory);
}

// If the storage lives on, it is being resized. Its old memory then serves as the holds' copy.
void Values::on_released(void* context) {
  const std::unique_ptr<Custodian> custodian(static_cast<Custodian*>(context));
  const std::shared_ptr<Values> values = custodian->values.lock();
  if (!values || values->is_freed()) return;
  const c10::Storage copy({}, values->size_, std::move(custodian->memory));
  values->end(copy);
}

void Values::stop_guarding() {
  const c10::Storage storage = strong();  // No other thread may free it while its owner changes.
  const std::lock_guard lock(mutex_);
  if (!std::exchange(is_guarded_, false)) return;
  clear_wire();
  const std::lock_guard registry(guarded().mutex);
  guarded().values.erase(address_);
}

void Values::begin_reading() {
  const std::lock_guard lock(mutex_);
  ++readers_;
  clear_wire();
}

void Values::end_reading() {
  --readers_;
  if (!is_freed()) set_wire();
}

void Values::end(c10::Storage copy) {
  const c10::Storage storage = strong();
  const std::lock_guard lock(mutex_);
  if (has_ended_.exchange(true)) return;
  // The wire stays on meanwhile, so that a second writer waits for the copy too.
  for (Hold* hold : holds_) hold->rescue(storage, copy);
  stop_guarding();
}

void Values::before_data_is_replaced(const Tensor& tensor) {
  const std::lock_guard lock(mutex_);
  for (Hold* hold : holds_) {
    if (hold->saved_ && torch_private::refers_to(*hold->saved_, tensor)) hold->replaced_ = tensor;
  }
}

Hold::Hold(std::shared_ptr<Values> values, Kind kind, const Tensor& saved)
    : values_(std::move(values)), is_private_(kind.is_private) {
  if (saved.defined()) saved_ = torch_private::weak_tensor(saved);
  const c10::Storage storage = values_->strong();
  const std::lock_guard lock(values_->mutex_);
  if (kind.is_strong || values_->has_ended_) storage_ = storage;
  if (is_private_ && values_->has_ended_) failure_ = "another thread wrote to it";
  values_->holds_.insert(this);
  if (is_private_) values_->take_custody();
}

Hold::~Hold() {
  const std::lock_guard lock(values_->mutex_);
  values_->holds_.erase(this);
}

// All private holds of the same values share one `copy`.
void Hold::rescue(const c10::Storage& storage, c10::Storage& copy) {
  if (is_copy_ || !storage) return;
  storage_ = storage;
  if (!is_private_) return;
  try {
    TORCH_CHECK(copy || !values_->was_resized(), "its storage was resized");
    if (!copy) copy = copy_of(storage, 0, values_->size_);
    storage_ = copy, is_copy_ = true;
  } catch (const c10::Error& error) {  // Torch would swallow it here, so backward raises it.
    failure_ = error.what_without_backtrace();
  }
}

void Hold::copy_now() {
  const c10::Storage storage = values_->strong();
  const std::lock_guard lock(values_->mutex_);
  c10::Storage copy;
  if (values_->is_current()) rescue(storage, copy);
}

void Hold::set_strong(bool is_strong) {
  const c10::Storage storage = values_->strong();
  const std::lock_guard lock(values_->mutex_);
  if (!values_->has_ended_) storage_ = is_strong ? storage : c10::Storage();
}

Tensor Hold::read(const View& view) const {
  const c10::Storage original = values_->strong();
  const std::lock_guard lock(values_->mutex_);
  if (replaced_.defined()) return replaced_;
  if (!is_private_) return original ? view.on(original) : Tensor();
  const bool is_lost = storage_ && !is_copy_ && !values_->is_current();
  TORCH_CHECK(
      failure_.empty() && !is_lost,
      "recompute cannot rebuild a tensor, because one that it is made from was overwritten "
      "and could not be copied first: ",
      failure_.empty() ? "its storage was resized, or another thread wrote to it" : failure_);
  return storage_ ? view.on(storage_) : Tensor();
}

}  // namespace dnnl_norm::recompute
