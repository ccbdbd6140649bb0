#include "cpu/norm/slabs.h"

#include <memory>
#include <numeric>
#include <vector>

#include "cpu/norm/channels.h"
#include "cpu/norm/workspace.h"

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

struct Slab {
  int64_t index;
  Range samples;
  Cells cells;
};

class Slabs {
 public:
  explicit Slabs(const NormProblem& whole) : whole_(whole), size_(samples_per_slab(whole.shape)) {}

  int64_t count() const { return ceil_div(whole_.shape.samples, size_); }

  // Calls visit(context, slab). Threads take whole slabs, unless
  // sharing each one keeps more of them busy.
  template <class Visit>
  void for_each(Context& context, int rows, double* stats, Visit visit) const {
    const Shape& shape = whole_.shape;
    const auto run = [&](int64_t index, int threads) {
      SlabContext own(context, threads);
      const int64_t first = index * size_, samples = std::min(size_, shape.samples - first);
      const Cells cells(whole_, first, samples,
                        own.allocate<double>(rows * samples * shape.channels), stats);
      const Slab slab{index, {first, first + samples}, cells};
      fill(slab);
      visit(own, slab);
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

  Range elements(const Slab& slab) const {
    const int64_t each = whole_.shape.per_sample();
    return {slab.samples.begin * each, slab.samples.end * each};
  }

  // Whether the slab has no byte of a workspace in common with another.
  bool has_own_bytes(const Slab& slab) const {
    const auto [begin, end] = elements(slab);
    return begin % 8 == 0 && (end % 8 == 0 || end == whole_.shape.numel());
  }

  // Moves the full-size tensors, where present, on to the slab's start.
  template <class... Pointers>
  void advance(const Slab& slab, Pointers&... tensors) const {
    const int64_t first = elements(slab).begin;
    visit_float_type(whole_.dtype, [&](auto element) {
      const auto moved = [&](const void* data) {
        return const_cast<char*>(static_cast<const char*>(data)) + first * sizeof(element);
      };
      ((tensors = tensors ? moved(tensors) : nullptr), ...);
    });
  }

 private:
  void fill(const Slab& slab) const {
    const int64_t channels = whole_.shape.channels;
    for (int64_t n = 0; n < slab.samples.size(); ++n) {
      const auto load = [&](const ChannelVector& from, Cells::Row row) {
        load_channels(of_sample(from, slab.samples.begin + n), {0, channels},
                      slab.cells.row(row) + n * channels, 1);
      };
      load(whole_.weight, Cells::kWeight);
      if (whole_.bias.data) load(whole_.bias, Cells::kBias);
      if (whole_.slopes.data) load(whole_.slopes, Cells::kSlope);
    }
    for (int64_t group = 0; whole_.mean.data && group < slab.cells.groups(); ++group) {
      slab.cells.take_moments(OneThread{}, whole_, group);
    }
  }

  static int64_t samples_per_slab(const Shape& shape) {
    constexpr int64_t kCells = 1024;
    if (shape.outer > 1) return 1;
    const int64_t aligned = kSampleAlignment / std::gcd(shape.per_sample(), kSampleAlignment);
    return round_up(even_size(shape.samples, ceil_div(kCells, shape.channels)), aligned);
  }

  const NormProblem& whole_;
  const int64_t size_;
};

}  // namespace

void for_each_slab(Context& context, const NormForward& args, const RunPhases<NormForward>& run) {
  const int64_t numel = args.shape.numel();
  if (!args.group_size) return run(context, args, {numel, context.threads});
  const Slabs slabs(args);
  slabs.for_each(context, Cells::kForwardRows, args.stats, [&](Context& own, const Slab& slab) {
    NormForward part = slab.cells.for_phases(args);
    slabs.advance(slab, part.input, part.residual, part.output);
    const Range elements = slabs.elements(slab);
    const bool copies_bits = args.workspace && !slabs.has_own_bytes(slab);
    if (copies_bits) {
      part.workspace = own.allocate<uint8_t>(workspace_bytes(elements.size()));
    } else if (args.workspace) {
      part.workspace += elements.begin / 8;
    }
    run(own, part, {numel, context.threads, &slab.cells});
    if (copies_bits) copy_bits(part.workspace, elements.size(), args.workspace, elements.begin);
  });
}

void for_each_slab(Context& context, const NormBackward& args, const RunPhases<NormBackward>& run) {
  const int64_t numel = args.shape.numel(), channels = args.shape.channels;
  if (!args.group_size) return run(context, args, {numel, context.threads});
  const Slabs slabs(args);
  const std::pair<Cells::Row, ParameterGradient> gradients[] = {
      {Cells::kGXhat, {context, args.grad_weight, channels, slabs.count()}},
      {Cells::kG, {context, args.grad_bias, channels, slabs.count()}},
      {Cells::kGSlope, {context, args.grad_slopes, channels, slabs.count()}}};
  slabs.for_each(context, Cells::kBackwardRows, nullptr, [&](Context& own, const Slab& slab) {
    NormBackward part = slab.cells.for_phases(args);
    slabs.advance(slab, part.input, part.residual, part.grad_output, part.grad_input,
                  part.grad_residual);
    if (args.workspace) part.workspace = bits_from(own, args.workspace, slabs.elements(slab));
    run(own, part, {numel, context.threads, &slab.cells});
    for (const auto& [row, gradient] : gradients) {
      gradient.collect(slab.index, slab.samples, {0, channels}, slab.cells.row(row));
    }
  });
  for (const auto& [row, gradient] : gradients) gradient.finish();
}

}  // namespace dnnl_norm::cpu
