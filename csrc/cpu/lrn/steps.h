// LRN's arithmetic on one contiguous run of the tensor. Buffers and windows start at the run's
// first element, and `ahead` is the distance to what should be prefetched meanwhile.
#pragma once

#include "common/backend.h"
#include "cpu/lrn/window.h"
#include "cpu/range.h"

namespace dnnl_norm::cpu {

template <class A>
class LrnSteps {
 public:
  virtual void square(Range run, A* squares) const = 0;
  virtual void write_output(Range run, const Window<A>& squares, int64_t ahead) const = 0;
  // scaled = dy d^-beta, and shares = scaled x / d.
  virtual void find_shares(Range run, const Window<A>& squares, A* scaled, A* shares,
                           int64_t ahead) const = 0;
  virtual void write_gradient(Range run, const Window<A>& shares, const A* scaled,
                              int64_t ahead) const = 0;

 protected:
  ~LrnSteps() = default;
};

// Takes the steps over the whole tensor, on all threads.
template <class A>
void run_steps(Context& context, const Lrn& args, const LrnSteps<A>& steps);

// The same without tiles, for what LrnTiling does not suit.
template <class A>
void run_steps_by_axes(Context& context, const Lrn& args, const LrnSteps<A>& steps);

}  // namespace dnnl_norm::cpu
