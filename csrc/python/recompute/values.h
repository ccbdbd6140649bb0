// What a storage holds between two writes, and the ways to hold on to that.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <unordered_set>

#include "python/recompute/view.h"

namespace dnnl_norm::recompute {

class Hold;

// The contents of one storage, until they are next written. It does not keep the storage alive.
//
// Any thread may trip the wire and so call `end`, even one that cannot take the GIL. That is why
// holds are rescued here, and Python only learns of a write when it next asks.
class Values : public std::enable_shared_from_this<Values> {
 public:
  explicit Values(const Tensor& tensor);
  ~Values();

  int64_t size() const { return size_; }
  bool lives_in(const Tensor& tensor) const {
    return torch_private::storage_of(tensor) == address_;
  }
  bool is_freed() const { return storage_.expired(); }
  bool was_freed_intact() const { return is_freed() && !has_ended_; }
  // Whether the storage is alive, and still holds these values.
  bool is_current() const;
  // Whether anything but a Hold keeps the storage alive.
  bool is_reachable() const;

  // From now on, any request for a pointer that can write to the storage ends these values.
  void guard();
  // The storage is about to be written, or to become reachable by code that we cannot watch.
  // Give a `copy` of the values if there is one already.
  void end(c10::Storage copy = {});
  // Takes the tripwire off for good, and takes the values to last.
  void stop_guarding();

  // Stock's kernels often ask for a writable pointer only to read. The wire is off meanwhile.
  void begin_reading();
  void end_reading();

  // `tensor.data` is about to be assigned. Autograd's nodes that saved `tensor` will see that.
  void before_data_is_replaced(const Tensor& tensor);

  bool is_known_to_python = false;

 private:
  friend class Hold;
  c10::Storage strong() const { return c10::Storage(storage_.lock()); }
  bool was_resized() const;
  void set_wire();
  void clear_wire();

  // `UntypedStorage.resize_` frees the memory without tripping the wire. So while the wire is set
  // and a rebuild depends on that memory, a Custodian owns it in the storage's stead.
  struct Custodian {
    c10::DataPtr memory;
    std::weak_ptr<Values> values;
  };
  void take_custody();
  void give_up_custody();
  static void on_released(void* custodian);

  const torch_private::WeakStorage storage_;
  c10::StorageImpl* const address_;  // The weak pointer keeps it from being reused.
  const void* const memory_;
  const int64_t size_;
  const torch_private::Version version_;
  std::atomic<bool> has_ended_ = false;
  bool is_guarded_ = false, is_wired_ = false;
  int readers_ = 0;
  Custodian* custodian_ = nullptr;  // The storage owns it.
  mutable std::recursive_mutex mutex_;
  std::unordered_set<Hold*> holds_;
};

// A reference to the storage of some Values, which is ours and not the program's.
class Hold {
 public:
  struct Kind {
    // A weak hold keeps nothing alive until the values end. Then it is strong.
    bool is_strong;
    // When the values end, it takes a copy. Otherwise it sees the write, as autograd's nodes do.
    bool is_private;
  };

  // `saved` is the very tensor that an autograd node would have kept, if this stands in for one.
  Hold(std::shared_ptr<Values> values, Kind kind, const Tensor& saved = {});
  ~Hold();

  const std::shared_ptr<Values>& values() const { return values_; }
  // Undefined if the hold is weak and the storage is gone. A weak private hold gives only its copy.
  Tensor read(const View& view) const;
  void set_strong(bool is_strong);
  // Takes the copy now, for a storage that will no longer be watched.
  void copy_now();

 private:
  friend class Values;
  void rescue(const c10::Storage& storage, c10::Storage& copy);

  const std::shared_ptr<Values> values_;
  const bool is_private_;
  c10::Storage storage_;
  bool is_copy_ = false;
  std::string failure_;
  std::optional<torch_private::WeakTensor> saved_;
  Tensor replaced_;
};

}  // namespace dnnl_norm::recompute
