#include "cpu/norm/slabs.h"

#include <memory>
#include <numeric>
#include <vector>

#include "cpu/norm/channels.h"

namespace dnnl_norm::cpu {
namespace {

// Its scratch memory lasts for one slab, and any thread may have one.
class SlabContext final : public Context {
 public:
  SlabContext(Context& outer, int threads) : outer_(outer) { this->threads = threads; }

  void* allocate_bytes(size_t bytes) override {
    return blocks_.emplace_back(new Line[ceil_div(bytes, sizeof(Line))]).get();
  }

  void run_tasks(int count, Task task, const void* closure) override {
    outer_.run_tasks(count, task, closure);
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };

  Context& outer_;
  std::vector<std::unique_ptr<Line[]>> blocks_;
};

class Slabs {
 public:
  explicit Slabs(const NormProblem& whole) : whole_(whole), size_(samples_per_slab(whole.shape)) {}

  int64_t count() const { return ceil_div(whole_.shape.samples, size_); }

  // Calls visit(context, slab, its cells, its first element). Threads take whole slabs, unless
  // sharing each one keeps more of them busy.
  template <class Visit>
  void for_each(Context& context, int rows, double* stats, Visit visit) const {
    const Shape& shape = whole_.shape;
    const auto run = [&](int64_t slab, int threads) {
      SlabContext own(context, threads);
      const int64_t first = slab * size_, samples = std::min(size_, shape.samples - first);
      const Cells cells(whole_, first, samples,
                        own.allocate<double>(rows * samples * shape.channels), stats);
      for (int64_t group = 0; group < cells.groups(); ++group) cells.spread(whole_, group);
      visit(own, slab, cells, first * shape.per_sample());
    };
    const int64_t work = shape.numel() + 32 * shape.cells();
    const int tasks = std::min<int64_t>(task_count(context.threads, work), count());
    const int sharing = task_count(context.threads, work / count());
    if (tasks == 1 || 8 * ceil_div(count(), tasks) * sharing > 9 * count()) {
      for (int64_t slab = 0; slab < count(); ++slab) run(slab, context.threads);
      return;
    }
    run_tasks(context, tasks, [&](int task) {
      const Range own = share(count(), tasks, task);
      for (int64_t slab = own.begin; slab < own.end; ++slab) run(slab, 1);
    });
  }

  // Moves each full-size tensor that is present on by `elements`.
  template <class... Pointers>
  void advance(int64_t elements, Pointers&... tensors) const {
    visit_float_type(whole_.dtype, [&](auto element) {
      const auto moved = [&](const void* data) {
        return const_cast<char*>(static_cast<const char*>(data)) + elements * sizeof(element);
      };
      ((tensors = tensors ? moved(tensors) : nullptr), ...);
    });
  }

 private:
  static int64_t samples_per_slab(const Shape& shape) {
    constexpr int64_t kCells = 4096;
    if (shape.outer > 1) return 1;
    const int64_t aligned = kSampleAlignment / std::gcd(shape.per_sample(), kSampleAlignment);
    return round_up(even_size(shape.samples, ceil_div(kCells, shape.channels)), aligned);
  }

  const NormProblem& whole_;
  const int64_t size_;
};

// The gradients of the parameters that all samples share, for each slab.
class SharedGradients {
  static constexpr ChannelVector NormBackward::* kGradients[] = {
      &NormBackward::grad_weight, &NormBackward::grad_bias, &NormBackward::grad_slopes};

 public:
  SharedGradients(Context& context, const NormBackward& whole, int64_t slabs)
      : whole_(whole),
        slabs_(slabs),
        sums_(context.allocate<double>(std::size(kGradients) * slabs * whole.shape.channels)) {}

  void collect(int64_t slab, const Cells& cells) const {
    NormBackward to = whole_;
    for (size_t which = 0; which < std::size(kGradients); ++which) {
      if (is_shared(which)) to.*kGradients[which] = {row(which, slab), 1, DType::kFloat64};
    }
    for (int64_t c = 0; c < whole_.shape.channels; ++c) cells.write_gradients(to, c);
  }

  void add_slabs() const {
    for (size_t which = 0; which < std::size(kGradients); ++which) {
      if (!is_shared(which)) continue;
      double* const total = row(which, 0);
      for (int64_t slab = 1; slab < slabs_; ++slab) {
        for (int64_t c = 0; c < whole_.shape.channels; ++c) total[c] += row(which, slab)[c];
      }
      store_channels(whole_.*kGradients[which], {0, whole_.shape.channels}, total);
    }
  }

 private:
  bool is_shared(size_t which) const {
    const ChannelVector& gradient = whole_.*kGradients[which];
    return gradient.data && !gradient.sample_stride;
  }

  double* row(size_t which, int64_t slab) const {
    return sums_ + (which * slabs_ + slab) * whole_.shape.channels;
  }

  const NormBackward& whole_;
  const int64_t slabs_;
  double* const sums_;
};

}  // namespace

void for_each_slab(Context& context, const NormForward& args, const RunPhases<NormForward>& run) {
  const int64_t numel = args.shape.numel();
  if (!args.group_size) return run(context, args, {numel, context.threads});
  const Slabs slabs(args);
  slabs.for_each(context, Cells::kForwardRows, args.stats,
                 [&](Context& own, int64_t, const Cells& cells, int64_t start) {
                   NormForward part = cells.for_phases(args);
                   slabs.advance(start, part.input, part.residual, part.output);
                   if (part.workspace) part.workspace += start / 8;
                   run(own, part, {numel, context.threads, &cells});
                 });
}

void for_each_slab(Context& context, const NormBackward& args, const RunPhases<NormBackward>& run) {
  const int64_t numel = args.shape.numel();
  if (!args.group_size) return run(context, args, {numel, context.threads});
  const Slabs slabs(args);
  const SharedGradients gradients(context, args, slabs.count());
  slabs.for_each(context, Cells::kBackwardRows, nullptr,
                 [&](Context& own, int64_t slab, const Cells& cells, int64_t start) {
                   NormBackward part = cells.for_phases(args);
                   slabs.advance(start, part.input, part.residual, part.grad_output,
                                 part.grad_input, part.grad_residual);
                   if (part.workspace) part.workspace += start / 8;
                   run(own, part, {numel, context.threads, &cells});
                   gradients.collect(slab, cells);
                 });
  gradients.add_slabs();
}

}  // namespace dnnl_norm::cpu
