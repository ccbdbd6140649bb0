// What a norm keeps for backward. The nodes in autograd.cpp and SyncBatchNorm's node, which is
// written in Python, all ask here.
//
// A program may overwrite any tensor that stock's autograd does not save. So of the caller's
// parameters we keep only those that stock saves too, and otherwise copies. The input and the
// residual are too large to copy on every call: _norm/saving.py protects them where a program's own
// stock calls were fused.
#pragma once

#include "ops/norm/operators.h"

namespace dnnl_norm {

// Beside these, a node always keeps its stats, its workspace and its mask.
struct Keeping {
  // The caller's own tensors. Autograd raises if one of them is changed in place, as for stock.
  bool input, weight, residual, slopes;
  // Copies of the weight, the bias and the slopes, which forward and backward both read.
  bool copies;

  // `slopes_are_cast` says that their dtype is not the input's, so stock would save a cast of them.
  static Keeping choose(Activation activation, bool frozen, const Wanted& wanted,
                        bool slopes_are_cast) {
    // All but ReLU and its like rebuild their argument, which must come out as it was in forward.
    const bool rebuilds = needs_argument(activation);
    return {rebuilds || wanted[kWeight] || (wanted[kInput] && !frozen),
            wanted[kInput] || wanted[kWeight] || wanted[kBias], rebuilds,
            is_learned(activation) && !slopes_are_cast, rebuilds};
  }
};

}  // namespace dnnl_norm
