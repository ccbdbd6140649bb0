#include "cpu/norm/mask.h"

#include <numeric>

#include "cpu/range.h"
#include "cpu/tasks.h"

namespace dnnl_norm::cpu {

const uint8_t* spread_mask(Context& context, const NormProblem& problem) {
  const uint8_t* const mask = problem.mask;
  if (!mask) return nullptr;
  const Shape shape = problem.shape;
  const int64_t inner = shape.inner, period = shape.channels * inner;
  const int64_t bytes = ceil_div(shape.numel(), 8);
  uint8_t* const bits = context.allocate<uint8_t>(workspace_bytes(shape.numel()));
  std::fill_n(bits + bytes, kTagBytes, 0);  // read_bits() reaches these.
  // While the mask's rows are alike, the bytes repeat after so many.
  const int64_t cycle = inner / std::gcd<int64_t>(inner, 8);
  const int tasks = task_count(context.threads, bytes);
  run_tasks(context, tasks, [&](int task) {
    constexpr int64_t kWorthCopying = 32;
    const Range own = share(bytes, tasks, task, 64);
    const uint8_t* const last = mask + std::min(shape.outer, own.end * 8 / period + 1) * inner;
    for (int64_t at = own.begin, size; at < own.end; at += size) {
      const uint8_t* const row = mask + at * 8 / period * inner;
      const int64_t rows_end = (std::mismatch(row + inner, last, row).first - mask) / inner;
      size = std::min(own.end - at, rows_end * period / 8 - at);
      const bool repeats = size >= cycle + kWorthCopying;
      if (!repeats) size = std::min(own.end - at, std::max(size, kWorthCopying));
      uint8_t* const to = bits + at;
      MaskReader reader(mask, shape, at * 8);
      int64_t done = repeats ? cycle : size;
      for (int64_t n = 0; n < done; ++n) to[n] = reader.next_byte();
      if (done == 1) std::fill_n(to, done = size, *to);
      for (; done < size; done *= 2) memcpy(to + done, to, std::min(done, size - done));
    }
  });
  return bits;
}

double count_positions(const NormProblem& problem) {
  const int64_t all = problem.shape.per_channel();
  return problem.mask ? all - std::count(problem.mask, problem.mask + all, 0) : all;
}

int64_t counted_element(const NormProblem& problem, int64_t position) {
  const auto [outer, channels, inner, samples] = problem.shape;
  if (const uint8_t* const mask = problem.mask) {
    const auto counts = [](uint8_t byte) { return byte != 0; };
    const int64_t later = std::find_if(mask + position, mask + outer * inner, counts) - mask;
    position = later < outer * inner ? later : std::find_if(mask, mask + position, counts) - mask;
  }
  return position / inner * channels * inner + position % inner;
}

}  // namespace dnnl_norm::cpu
