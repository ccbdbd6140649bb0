// How a problem with groups is cut into slabs of whole samples, which the phases take one by one.
//
// Slabs depend on the shape alone and are added up in order, so the number of threads changes no
// bit. They also bound the size of the table of cells.
#pragma once

#include <functional>

#include "common/backend.h"
#include "common/pooling.h"
#include "cpu/range.h"

namespace dnnl_norm::cpu {

// What the phases know of the call, beyond the part that they run on.
struct Whole {
  int64_t numel;
  int threads;
  const Cells* cells = nullptr;  // Of that part. BatchNorm has none.
};

template <class Problem>
using RunPhases = std::function<void(Context&, const Problem&, const Whole&)>;

// Calls `run` for each slab. BatchNorm has one, which is the problem itself.
void for_each_slab(Context& context, const NormForward& args, const RunPhases<NormForward>& run);
// A workspace must be in the order of the tensors.
void for_each_slab(Context& context, const NormBackward& args, const RunPhases<NormBackward>& run);

}  // namespace dnnl_norm::cpu
