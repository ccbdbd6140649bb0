// Copies of the operands that are not being watched, such as weights.
#pragma once

#include <cstring>
#include <map>

#include "python/recompute/values.h"

namespace dnnl_norm::recompute {

class Copies {
 public:
  // The copy is aligned as `operand` is, since some kernels choose their loops by that.
  std::pair<std::unique_ptr<Hold>, View> of(const Tensor& operand) {
    View view(operand);
    const int64_t start = view.span() ? view.offset * view.element_size() : 0;
    const int64_t lead = start % kAlignment, count = lead + view.span();
    view.offset = lead / view.element_size();
    const c10::Storage& storage = operand.storage();
    TORCH_CHECK(start + view.span() <= static_cast<int64_t>(storage.nbytes()),
                "cannot copy a tensor whose storage has been freed");
    const char* const first = static_cast<const char*>(storage.data()) + start - lead;

    // Many calls read the same mask or table. Only the CPU can tell at once that it is unchanged.
    std::weak_ptr<Values>& earlier = made_[{first, count}];
    if (const auto values = earlier.lock(); values && operand.is_cpu() && count) {
      auto hold = std::make_unique<Hold>(values, Hold::Kind{true, false});
      const Tensor copy = hold->read(view);
      if (copy.defined() && !std::memcmp(copy.storage().data(), first, count)) {
        return {std::move(hold), view};
      }
    }
    const Tensor copy = view.on(copy_of(storage, start - lead, count));
    const auto values = std::make_shared<Values>(copy);
    earlier = values;
    if (made_.size() > kMostRemembered) made_.clear();
    return {std::make_unique<Hold>(values, Hold::Kind{true, false}), view};
  }

 private:
  static constexpr int64_t kAlignment = 64;
  static constexpr size_t kMostRemembered = 4096;
  std::map<std::pair<const void*, int64_t>, std::weak_ptr<Values>> made_;
};

}  // namespace dnnl_norm::recompute
