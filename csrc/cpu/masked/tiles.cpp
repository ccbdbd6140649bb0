#include "cpu/masked/tiles.h"

#include "cpu/streaming.h"

namespace dnnl_norm::cpu::masked {

uint64_t Tiles::pack(const uint8_t* bytes, int64_t count) {
  uint64_t bits = 0;
  int64_t i = 0;
  for (constexpr uint64_t kLow = 0x7f7f7f7f7f7f7f7f; i + 8 <= count; i += 8) {
    // The top bit of each byte says whether it is nonzero, and the product gathers those.
    const auto eight = read<uint64_t>(bytes + i);
    bits |= ((((eight & kLow) + kLow) | eight) & ~kLow) * 0x0002040810204081 >> 56 << i;
  }
  for (; i < count; ++i) bits |= uint64_t{bytes[i] != 0} << i;
  return bits;
}

Tiles::Tiles(Context& context, const BatchNormProblem& problem)
    : context_(context), shape_(problem.shape), mask_(problem.mask) {
  const auto [outer, channels, inner] = shape_;
  if (inner > kSegment / 2) {
    pieces_ = ceil_div(inner, kSegment);
    // Enough planes to end on a cache line, since streaming a part of one is slow.
    visit_float_type(problem.dtype, [&](auto element) {
      const int64_t line = 64 / sizeof(element), planes = line / std::gcd(shape_.inner, line);
      if (planes <= 4 && shape_.channels % planes == 0) group_ = planes;
    });
    uint64_t* to = words_ = context.allocate<uint64_t>(outer * pieces_);
    for (int64_t row = 0; row < outer; ++row) {
      for (int64_t at = 0; at < inner; at += kSegment) {
        *to++ = pack(mask_ + row * inner + at, std::min<int64_t>(kSegment, inner - at));
      }
    }
  } else {
    repeat_ = inner;
    segment_ = kSegment / inner * inner;
    group_ = std::min(channels, kColumns / kSegment * segment_ / inner);
    for (int64_t at = 0; at < segment_; at += inner) copies_ |= uint64_t{1} << at;
  }
  constexpr int64_t kEnoughTiles = 64, kLeastTile = 65536;
  groups_ = ceil_div(channels, group_);
  chunks_ = std::clamp<int64_t>(group_ * shape_.per_channel() / kLeastTile, 1,
                                ceil_div(kEnoughTiles, groups_));

  const uint8_t* const end = mask_ + shape_.per_channel();
  const auto counts = [](uint8_t byte) { return byte != 0; };
  count_ = std::count_if(mask_, end, counts);
  const int64_t position = count_ ? std::find_if(mask_, end, counts) - mask_ : 0;
  first_ = position / inner * channels * inner + position % inner;
}

bool Tiles::should_stream(const void* output, int lanes, int64_t element_bytes) const {
  const auto fills_lines = [&](int64_t channels) {
    return channels * shape_.inner * element_bytes % 64 == 0;
  };
  return fills_lines(group_) && fills_lines(shape_.channels) &&
         (planar() ? shape_.inner : segment_) % lanes == 0 &&
         cpu::should_stream(output, shape_.numel() * element_bytes, context_.threads);
}

void Tiles::keep_sums(Range channels, int64_t chunk, const double* firsts, const double* seconds) {
  double* const to = sums_ + 2 * (chunk * shape_.channels + channels.begin);
  if (repeat_ == 1) {
    for (int64_t c = 0; c < channels.size(); ++c) to[2 * c] = firsts[c], to[2 * c + 1] = seconds[c];
    return;
  }
  for (int64_t c = 0; c < channels.size(); ++c) {
    to[2 * c] = std::accumulate(firsts + c * repeat_, firsts + (c + 1) * repeat_, 0.0);
    to[2 * c + 1] = std::accumulate(seconds + c * repeat_, seconds + (c + 1) * repeat_, 0.0);
  }
}

void Tiles::add_chunks(Range channels, double* firsts, double* seconds) const {
  std::fill_n(firsts, channels.size(), 0.0);
  std::fill_n(seconds, channels.size(), 0.0);
  for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
    const double* const from = sums_ + 2 * (chunk * shape_.channels + channels.begin);
    for (int64_t c = 0; c < channels.size(); ++c) {
      firsts[c] += from[2 * c];
      seconds[c] += from[2 * c + 1];
    }
  }
}

void Tiles::run(Phases& phases, int rounds, bool maps) {
  if (rounds) sums_ = context_.allocate<double>(2 * chunks_ * shape_.channels);
  const int64_t tiles = groups_ * chunks_;
  const int tasks = std::min<int64_t>(task_count(context_.threads, shape_.numel()), tiles);
  const auto for_each_tile = [&](bool backwards, const auto& visit) {
    run_tasks(context_, tasks, [&](int task) {
      const Range own = share(tiles, tasks, task);
      for (int64_t n = 0; n < own.size(); ++n) {
        const int64_t tile = backwards ? own.end - 1 - n : own.begin + n;
        visit(group(tile % groups_), tile / groups_);
      }
    });
  };
  const auto reduce = [&](Range channels, const auto& sum) {
    for (int round = std::min(rounds, 1); round <= rounds; ++round) {
      if (round) sum();
      for_each_block(channels, [&](Range block) { phases.finish(block, round == rounds); });
    }
  };
  constexpr int64_t kLargestCachedGroup = 1 << 19;
  split_prefetch_ = planar() && chunks_ == 1 && rounds && maps &&
                    group_ * shape_.per_channel() <= kLargestCachedGroup;
  if (chunks_ == 1) {  // Every pass over a group is then made while it is in cache.
    return for_each_tile(false, [&](Range channels, int64_t) {
      reduce(channels, [&] { phases.sum(channels, 0); });
      if (maps) phases.map(channels, 0);
    });
  }
  reduce({0, shape_.channels}, [&] {
    for_each_tile(false, [&](Range channels, int64_t chunk) { phases.sum(channels, chunk); });
  });
  // Backwards, to start on what the sums left in cache.
  if (maps)
    for_each_tile(true, [&](Range channels, int64_t chunk) { phases.map(channels, chunk); });
}

}  // namespace dnnl_norm::cpu::masked
