// The order in which the phases run. Forward and backward share it.
//
// Where a thread can take whole channels, it makes both passes over a band of them while that is
// in cache. With too few channels to go round, or in channels-last, the threads share each channel.
// The tensor is then read twice, the second time backwards, to start on what is still in cache.
#pragma once

#include <optional>

#include "cpu/norm/channels.h"

namespace dnnl_norm::cpu {

class Phases {
 public:
  virtual int64_t element_bytes() const = 0;
  // Sets the coefficients that sum() reads, for one block of channels.
  virtual void prepare(Range channels) const = 0;
  // Reduces one tile. sum_planes() describes `split_prefetch`.
  virtual void sum(Range channels, int64_t chunk, bool split_prefetch) const = 0;
  // Turns sums into per-channel results, and the coefficients that map() reads. It gets all the
  // channels that are pooled together.
  virtual void finish(Range channels) const = 0;
  // Writes the full-size results for runs of elements, which are a whole number of rows and of
  // vectors apart.
  virtual void map(const Streams& elements, std::optional<Lookahead> ahead) const = 0;

 protected:
  ~Phases() = default;
};

// finish() always runs; prepare() and sum() if `sums`; map() if `maps`.
void run_phases(Context& context, const Partition& partition, const Phases& phases, bool sums,
                bool maps);

}  // namespace dnnl_norm::cpu
