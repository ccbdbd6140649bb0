// LRN for windows that no tile can hold. Each launch sums along one axis, through scratch memory.
#include "cuda/lrn/lrn.cuh"
#include "cuda/phases.cuh"

namespace dnnl_norm::gpu {
namespace {

// Slices of the outer axis are taken this many elements at a time, which bounds the scratch.
constexpr int64_t kChunk = int64_t{1} << 21;

// What a sweep does with its sums.
enum class Then { kKeep, kNormalize, kWeigh, kDifferentiate };

template <class T>
struct Sweep {
  using A = Compute<T>;
  LrnFormula<A> formula;
  const T *input, *grad_output;
  T* result;
  const A* terms;  // If null, the terms are the input's squares.
  A *kept, *direct;
  int64_t count, extent, stride, before, after;
  Then then;
};

template <class T>
__global__ void __launch_bounds__(kThreads) lrn_sweep_kernel(const Sweep<T> s) {
  using A = Compute<T>;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= s.count) return;
  const int64_t behind = index / s.stride % s.extent, ahead = s.extent - 1 - behind;
  const int64_t first = index - (behind < s.before ? behind : s.before) * s.stride;
  const int64_t last = index + (ahead < s.after ? ahead : s.after) * s.stride;
  A sum = 0, lost = 0;  // Compensated, since these windows can be very long.
  for (int64_t at = first; at <= last; at += s.stride) {
    const A term = s.terms ? s.terms[at] : to_compute(s.input[at]) * to_compute(s.input[at]);
    const A next = sum + term, taken = next - sum;
    lost += (sum - (next - taken)) + (term - taken);
    sum = next;
  }
  if (lost == lost) sum += lost;  // An infinite sum leaves a NaN.

  const A x = to_compute(s.input[index]);
  if (s.then == Then::kKeep) {
    s.kept[index] = sum;
  } else if (s.then == Then::kDifferentiate) {
    s.result[index] = from_compute<T>(s.formula.gradient(x, s.direct[index], sum));
  } else if (const LrnFactors<A> factors = s.formula.factors(sum); s.then == Then::kNormalize) {
    s.result[index] = from_compute<T>(x * factors.power);
  } else {
    const A dy = to_compute(s.grad_output[index]);
    s.direct[index] = dy * factors.power;
    s.kept[index] = factors.influence(x, dy);
  }
}

template <class T>
void launch_sweeps(const Device& device, const Lrn& args) {
  using A = Compute<T>;
  const bool backward = args.grad_output;
  int64_t slice = args.inner;
  for (int axis = 0; axis < args.axes; ++axis) slice *= args.extents[axis];
  const int64_t numel = args.outer * slice;
  const int64_t chunk = std::clamp<int64_t>(kChunk / slice, 1, args.outer) * slice;
  const int sweeps = backward ? 2 * args.axes : args.axes;
  A* const scratch[2] = {sweeps > 1 ? device.allocate<A>(chunk) : nullptr,
                         sweeps > 2 ? device.allocate<A>(chunk) : nullptr};
  Sweep<T> s{LrnFormula<A>(args)};
  s.direct = backward ? device.allocate<A>(chunk) : nullptr;

  for (int64_t start = 0; start < numel; start += chunk) {
    s.input = static_cast<const T*>(args.input) + start;
    s.grad_output = backward ? static_cast<const T*>(args.grad_output) + start : nullptr;
    s.result = static_cast<T*>(args.result) + start;
    s.count = std::min(chunk, numel - start);
    s.terms = nullptr;
    for (int sweep = 0; sweep < sweeps; ++sweep) {
      const int axis = sweep % args.axes;
      const bool mirrored = sweep >= args.axes;
      s.extent = args.extents[axis];
      s.stride = (axis == 0 ? slice : s.stride) / s.extent;
      s.before = mirrored ? args.after : args.before;
      s.after = mirrored ? args.before : args.after;
      s.kept = scratch[sweep % 2];
      const Then last = !backward  ? Then::kNormalize
                        : mirrored ? Then::kDifferentiate
                                   : Then::kWeigh;
      s.then = axis == args.axes - 1 ? last : Then::kKeep;
      device.launch("LRN", lrn_sweep_kernel<T>, {ceil_div(s.count, kThreads), kThreads}, s);
      s.terms = s.kept;
    }
  }
}

}  // namespace

void lrn_in_sweeps(const Device& device, const Lrn& args) {
  visit_float_type(args.dtype, [&](auto x) { launch_sweeps<decltype(x)>(device, args); });
}

}  // namespace dnnl_norm::gpu
