// Ranges of indices, and how to cut them evenly.
#pragma once

#include <algorithm>

#include "common/dtype.h"

namespace dnnl_norm::cpu {

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

// Piece `index` of [0, total) cut into `pieces`, at multiples of `unit`.
inline Range share(int64_t total, int64_t pieces, int64_t index, int64_t unit = 1) {
  const int64_t units = ceil_div(total, unit);
  return {std::min(total, units * index / pieces * unit),
          std::min(total, units * (index + 1) / pieces * unit)};
}

// The largest size up to `most` that cuts `extent` into pieces of about one size.
inline int64_t even_size(int64_t extent, int64_t most) {
  return ceil_div(extent, ceil_div(extent, std::max<int64_t>(most, 1)));
}

}  // namespace dnnl_norm::cpu
