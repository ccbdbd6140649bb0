// LRN along one axis with a window of up to 5, as across channels usually is. A thread loads a run
// of that axis and its margins, all at once, and needs nothing from other threads.
#include "cuda/lrn/lrn.cuh"
#include "cuda/phases.cuh"

namespace dnnl_norm::gpu {
namespace {

constexpr int kReach = 2;

// The tensor as (lines, extent, inner), with each line cut into `runs` runs.
template <class T>
struct Problem {
  const T *input, *grad_output;
  T* result;
  int64_t extent, inner, runs, threads;
  int before, after;
  LrnFormula<Compute<T>> formula;
};

// A run along the innermost axis, which is one pack. Its margins hit in L1.
template <class T>
struct PackedRun {
  static constexpr int kLength = kLanes<T>;
  int64_t index;
  int behind, ahead;  // How far the line goes from the run's start, as far as margins care.

  template <class Index>
  DN_DEVICE PackedRun(const Problem<T>& p, Index thread) : index(int64_t{thread} * kLength) {
    const int64_t position = int64_t{thread % static_cast<Index>(p.runs)} * kLength;
    behind = clamp_to(position, 2 * kReach), ahead = clamp_to(p.extent - position, 4 * kLength);
  }

  template <int kMargin>
  DN_DEVICE void load(const T* data, Compute<T> (&values)[kLength + 2 * kMargin]) const {
    constexpr int kSide = (kMargin + kLength - 1) / kLength;
    Pack<T> packs[2 * kSide + 1];
#pragma unroll
    for (int i = -kSide; i <= kSide; ++i) {
      if (i < 0 ? (i + 1) * kLength > -behind : i * kLength < ahead) {
        packs[i + kSide].template load<Reuse::kLater>(data + index + i * kLength);
      }
    }
#pragma unroll
    for (int i = 0; i < kLength + 2 * kMargin; ++i) {
      const int at = i - kMargin + kSide * kLength;
      values[i] = packs[at / kLength][at % kLength];
    }
  }

  DN_DEVICE void store(T* data, const Compute<T> (&values)[kLength]) const {
    Pack<T>(values).store(data + index);
  }
};

// A run along any axis, at any alignment. Neighbouring threads take neighbouring inner positions.
template <class T>
struct StridedRun {
  static constexpr int kLength = sizeof(T) == 8 ? 4 : 16;
  int64_t index, stride;
  int behind, ahead;

  template <class Index>
  DN_DEVICE StridedRun(const Problem<T>& p, Index thread) : stride(p.inner) {
    const auto inner = static_cast<Index>(p.inner), runs = static_cast<Index>(p.runs);
    const Index run = thread / inner;
    const int64_t position = int64_t{run % runs} * kLength;
    index = (run / runs * p.extent + position) * stride + thread % inner;
    behind = clamp_to(position, 2 * kReach), ahead = clamp_to(p.extent - position, 4 * kLength);
  }

  template <int kMargin>
  DN_DEVICE void load(const T* data, Compute<T> (&values)[kLength + 2 * kMargin]) const {
    T raw[kLength + 2 * kMargin] = {};
#pragma unroll
    for (int i = -kMargin; i < kLength + kMargin; ++i) {
      if (i < 0 ? i >= -behind : i < ahead) raw[i + kMargin] = data[index + i * stride];
    }
#pragma unroll
    for (int i = 0; i < kLength + 2 * kMargin; ++i) values[i] = to_compute(raw[i]);
  }

  DN_DEVICE void store(T* data, const Compute<T> (&values)[kLength]) const {
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      if (i < ahead) data[index + i * stride] = from_compute<T>(values[i]);
    }
  }
};

// sums[i] is the window's sum around terms[i + kReach].
template <class A, int kCount>
DN_DEVICE void window_sums(const A (&terms)[kCount + 2 * kReach], int before, int after,
                           A (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    sums[i] = terms[i + kReach];
#pragma unroll
    for (int distance = 1; distance <= kReach; ++distance) {
      if (distance <= before) sums[i] += terms[i + kReach - distance];
      if (distance <= after) sums[i] += terms[i + kReach + distance];
    }
  }
}

template <class T, class Run, bool kBackward>
__global__ void __launch_bounds__(kThreads, 2) lrn_run_kernel(const Problem<T> p) {
  using A = Compute<T>;
  // Backward needs the factors of the run's neighbours too.
  constexpr int kLength = Run::kLength, kMargin = kBackward ? kReach : 0;
  constexpr int kFactors = kLength + 2 * kMargin, kInputs = kFactors + 2 * kReach;
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (thread >= p.threads) return;
  // 32-bit division is several times faster.
  const Run run = p.threads <= INT_MAX ? Run(p, static_cast<unsigned>(thread)) : Run(p, thread);

  A x[kInputs], squares[kInputs], sums[kFactors], result[kLength];
  [[maybe_unused]] A dy[kFactors];
  run.template load<kMargin + kReach>(p.input, x);
  if constexpr (kBackward) run.template load<kMargin>(p.grad_output, dy);
#pragma unroll
  for (int i = 0; i < kInputs; ++i) squares[i] = x[i] * x[i];
  window_sums(squares, p.before, p.after, sums);
  LrnFactors<A> factors[kFactors];
  p.formula.factors(sums, factors);

  if constexpr (kBackward) {
    A influences[kFactors];
#pragma unroll
    for (int i = 0; i < kFactors; ++i) {
      const bool exists = i - kMargin >= -run.behind && i - kMargin < run.ahead;
      influences[i] = exists ? factors[i].influence(x[i + kReach], dy[i]) : 0;
    }
    window_sums(influences, p.after, p.before, result);
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      const A direct = dy[i + kMargin] * factors[i + kMargin].power;
      result[i] = p.formula.gradient(x[i + kMargin + kReach], direct, result[i]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kLength; ++i) result[i] = x[i + kReach] * factors[i].power;
  }
  run.store(p.result, result);
}

template <class T, class Run, bool kBackward>
void launch_runs(const Device& device, const Lrn& args) {
  const int64_t runs = ceil_div(args.extents[0], Run::kLength);
  const Problem<T> problem{static_cast<const T*>(args.input),
                           static_cast<const T*>(args.grad_output),
                           static_cast<T*>(args.result),
                           args.extents[0],
                           args.inner,
                           runs,
                           args.outer * runs * args.inner,
                           static_cast<int>(args.before),
                           static_cast<int>(args.after),
                           LrnFormula<Compute<T>>(args)};
  device.launch("LRN", lrn_run_kernel<T, Run, kBackward>,
                {ceil_div(problem.threads, kThreads), kThreads}, problem);
}

}  // namespace

bool lrn_in_registers(const Device& device, const Lrn& args) {
  if (args.axes != 1 || args.before > kReach || args.after > kReach) return false;
  visit_lrn(args, [&](auto x, auto backward) {
    using T = decltype(x);
    constexpr bool kBackward = decltype(backward)::value;
    if (args.inner == 1 && args.extents[0] % kLanes<T> == 0 &&
        pack_aligned<T>(args.input, args.grad_output, args.result)) {
      launch_runs<T, PackedRun<T>, kBackward>(device, args);
    } else {
      launch_runs<T, StridedRun<T>, kBackward>(device, args);
    }
  });
  return true;
}

}  // namespace dnnl_norm::gpu
