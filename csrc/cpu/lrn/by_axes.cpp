// LRN for windows on so many axes that a tile's padding would dwarf the tensor. Each step goes over
// the whole tensor, through buffers of the tensor's size.
#include "cpu/lrn/steps.h"
#include "cpu/tasks.h"

namespace dnnl_norm::cpu {
namespace {

template <class A>
class AxisByAxis {
 public:
  AxisByAxis(Context& context, const Lrn& args)
      : context_(context),
        args_(args),
        numel_(args.numel()),
        tasks_(task_count(context.threads, 4 * numel_)) {}

  void run(const LrnSteps<A>& steps) const {
    A *values = new_buffer(), *spare = new_buffer();
    const auto summed = [&](Range run) { return Window<A>(values + run.begin, 0, 1); };
    for_each_share([&](Range run) { steps.square(run, values + run.begin); });
    sum_windows(values, spare, args_.before, args_.after);
    if (!args_.grad_output) {
      return for_each_share([&](Range run) { steps.write_output(run, summed(run), 0); });
    }
    A* const scaled = new_buffer();
    for_each_share([&](Range run) {
      steps.find_shares(run, summed(run), scaled + run.begin, spare + run.begin, 0);
    });
    std::swap(values, spare);
    sum_windows(values, spare, args_.after, args_.before);
    for_each_share(
        [&](Range run) { steps.write_gradient(run, summed(run), scaled + run.begin, 0); });
  }

 private:
  // The steps access whole vectors, even at the end of a run.
  static constexpr int64_t kUnit = kMaxBundle * Simd<A>::kLanes;

  A* new_buffer() const {
    A* const buffer = context_.allocate<A>(numel_ + kUnit);
    std::fill_n(buffer + numel_, kUnit, A(0));
    return buffer;
  }

  template <class Visit>
  void for_each_share(Visit visit) const {
    run_tasks(context_, tasks_, [&](int task) { visit(share(numel_, tasks_, task, kUnit)); });
  }

  // Leaves the sums in `values`.
  void sum_windows(A*& values, A*& spare, int64_t before, int64_t after) const {
    int64_t stride = numel_ / args_.outer;
    for (int axis = 0; axis < args_.axes; ++axis, std::swap(values, spare)) {
      const int64_t extent = args_.extents[axis];
      stride /= extent;
      for_each_share([&](Range own) {
        int64_t place = own.begin / stride % extent, offset = own.begin % stride;
        for (int64_t i = own.begin; i < own.end; ++i) {
          const int64_t last = std::min(after, extent - 1 - place);
          double sum = 0;
          for (int64_t tap = -std::min(before, place); tap <= last; ++tap) {
            sum += values[i + tap * stride];
          }
          spare[i] = static_cast<A>(sum);
          if (++offset < stride) continue;
          offset = 0;
          if (++place == extent) place = 0;
        }
      });
    }
  }

  Context& context_;
  const Lrn& args_;
  const int64_t numel_;
  const int tasks_;
};

}  // namespace

template <class A>
void run_steps_by_axes(Context& context, const Lrn& args, const LrnSteps<A>& steps) {
  AxisByAxis<A>(context, args).run(steps);
}

template void run_steps_by_axes(Context&, const Lrn&, const LrnSteps<float>&);
template void run_steps_by_axes(Context&, const Lrn&, const LrnSteps<double>&);

}  // namespace dnnl_norm::cpu
