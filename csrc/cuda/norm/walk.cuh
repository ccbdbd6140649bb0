// Leads a thread through the packs that plan.h gives it.
#pragma once

#include "cuda/math.cuh"
#include "cuda/norm/plan.h"
#include "cuda/pack.cuh"

namespace dnnl_norm::gpu {

// A reducing walk runs forward, and meets each element once, in its own channel's block. A writing
// walk meets each octet once, and runs backward, to start on what a reduction left in L2.
enum class Purpose { kReduce, kWrite };

// Where a pack is.
struct Spot {
  int64_t index;   // Of its first element.
  int size;        // How many of its lanes to access. With 0, `index` may be out of bounds.
  unsigned lanes;  // A bit for each lane that belongs to the block's track.

  DN_DEVICE bool counts(int lane) const { return lanes & 1u << lane; }
};

DN_DEVICE unsigned first_lanes(int count) { return (1u << count) - 1; }

// How many lanes of the pack at `index` lie before `end`.
template <class T>
DN_DEVICE int size_at(int64_t end, int64_t index) {
  const int64_t cut = end & -kLanes<T>;
  return index < cut ? kLanes<T> : index == cut ? static_cast<int>(end - cut) : 0;
}

// A block's share of the plan.
template <Purpose kPurpose>
struct Share {
  static constexpr bool kBackward = kPurpose == Purpose::kWrite;
  unsigned track, split;
  int passes;
  int64_t first_pass;

  DN_DEVICE explicit Share(const Plan& plan) {
    const unsigned block = kBackward ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    track = block % plan.tracks, split = block / plan.tracks;
    const int64_t begin = int64_t{split} * plan.passes_per_block;
    passes = clamp_to(plan.passes - begin, plan.passes_per_block);
    first_pass = kBackward ? begin + passes - 1 : begin;
  }
};

template <class T, Purpose kPurpose>
class ColumnWalk : public Share<kPurpose> {
 public:
  using Element = T;
  static constexpr bool kPlanes = false;
  static constexpr Reuse kReuse = kPurpose == Purpose::kReduce ? Reuse::kLater : Reuse::kNever;
  const Plan& plan;

  DN_DEVICE explicit ColumnWalk(const Plan& plan) : Share<kPurpose>(plan), plan(plan) {
    const int row = threadIdx.x / plan.columns;
    const int64_t column = strip_start() + first_entry();
    const bool active = row < plan.rows && column < plan.width;
    // An idle thread stays beyond the end in either direction.
    index_ = active ? (this->first_pass * plan.rows + row) * plan.width + column : INT64_MAX / 2;
    index_ += sample() * plan.per_sample;
  }

  DN_DEVICE Spot next() {
    const int size = size_at<T>((sample() + 1) * plan.per_sample, index_);
    const Spot spot{index_, size, first_lanes(size)};
    index_ += (this->kBackward ? -plan.rows : plan.rows) * plan.width;
    return spot;
  }

  // An entry is one of the strip's columns of elements.
  static DN_INLINE int entries(const Plan& plan) { return plan.columns * kLanes<T>; }
  DN_DEVICE int64_t sample() const { return this->track / plan.strips; }
  DN_DEVICE int64_t strip_start() const {
    return int64_t{this->track % plan.strips} * entries(plan);
  }
  DN_DEVICE int first_entry() const { return threadIdx.x % plan.columns * kLanes<T>; }

  DN_DEVICE int64_t channel(int entry) const {
    const int64_t channels = plan.shape.channels;
    return sample() * channels + (strip_start() + entry) / plan.shape.inner % channels;
  }

  // What a thread keeps of a table with an item per entry.
  template <class Item>
  struct Lanes {
    Item items[kLanes<T>];

    DN_DEVICE Lanes(const ColumnWalk& walk, const Item* table) {
#pragma unroll
      for (int lane = 0; lane < kLanes<T>; ++lane) items[lane] = table[walk.first_entry() + lane];
    }

    DN_DEVICE Item at(const Spot&, int lane) const { return items[lane]; }
  };

 private:
  int64_t index_;
};

template <class T, Purpose kPurpose>
class PlaneWalk : public Share<kPurpose> {
 public:
  using Element = T;
  static constexpr bool kPlanes = true;
  static constexpr Reuse kReuse = ColumnWalk<T, kPurpose>::kReuse;
  const Plan& plan;

  DN_DEVICE explicit PlaneWalk(const Plan& plan) : Share<kPurpose>(plan), plan(plan) {
    const int64_t position = (this->first_pass * plan.threads + threadIdx.x) * kLanes<T>;
    const int64_t plane = position / plan.width;
    start_ = (plane * plan.shape.channels + this->track) * plan.shape.inner;
    offset_ = position - plane * plan.width;
  }

  DN_DEVICE Spot next() {
    const Spot spot = here();
    const int64_t between_planes = plan.shape.channels * plan.shape.inner;
    constexpr int kSign = Share<kPurpose>::kBackward ? -1 : 1;
    start_ += kSign * plan.rows * between_planes;
    offset_ += kSign * plan.columns;
    if (this->kBackward ? offset_ < 0 : offset_ >= plan.width) {
      start_ += kSign * between_planes;
      offset_ -= kSign * plan.width;
    }
    return spot;
  }

  // The entries are the block's channel and the next, into which its last octet may reach.
  static DN_INLINE int entries(const Plan&) { return 2; }

  DN_DEVICE int64_t channel(int entry) const {
    return this->track + entry < plan.tracks ? this->track + entry : 0;
  }

  template <class Item>
  struct Lanes {
    Item own, following;

    DN_DEVICE Lanes(const PlaneWalk&, const Item* table) : own(table[0]), following(table[1]) {}

    DN_DEVICE Item at(const Spot& spot, int lane) const {
      Item item = own;
      if (kPurpose == Purpose::kWrite && !spot.counts(lane)) item = following;
      return item;
    }
  };

 private:
  DN_DEVICE Spot here() const {
    const bool exists = start_ < plan.numel;
    if (!plan.ragged) return {start_ + offset_, exists ? kLanes<T> : 0, first_lanes(kLanes<T>)};
    // Only the few elements at either end of a plane matter, so 32 bits do from here on.
    const int lead = static_cast<int>(start_) & (kOctet - 1);
    const int behind = at_most(offset_, kOctet) - lead;
    const int ahead = at_most(plan.width - offset_, 4 * kOctet) + lead -
                      static_cast<int>(plan.width - plan.shape.inner);
    const unsigned lanes =
        first_lanes(max(min(ahead, kLanes<T>), 0)) & ~first_lanes(max(-behind, 0));
    // An octet is written by the block that has its first element.
    const int into_octet = static_cast<int>(offset_) & (kOctet - 1);
    const bool mine = kPurpose == Purpose::kReduce
                          ? lanes != 0
                          : (lead == 0 || offset_ >= kOctet) && ahead + into_octet > 0;
    const int64_t index = (start_ & -kOctet) + offset_;
    return {index, exists && mine ? size_at<T>(plan.numel, index) : 0, lanes};
  }

  int64_t start_;   // Of the plane.
  int64_t offset_;  // From the octet in which the plane starts.
};

// Has the block compute make(channel) once per entry, and gives each thread its lanes' results.
template <class Item, class Walk, class Make>
DN_DEVICE auto per_lane(const Walk& walk, Item* table, Make make) {
  const int entry = threadIdx.x;
  if (entry < Walk::entries(walk.plan)) table[entry] = make(walk.channel(entry));
  __syncthreads();
  return typename Walk::template Lanes<Item>(walk, table);
}

// A walk's next few packs. A kernel loads them all before it uses any, to hide the latency.
template <class Walk, int kCount, bool kMasked>
class Batch {
  using T = typename Walk::Element;
  static_assert(kPassesPerStep % kCount == 0);

 public:
  Spot spots[kCount];

  // A tensor to load from, unless `data` is null.
  struct Source {
    const void* data;
    Pack<T> packs[kCount] = {};
  };

  // Only if kMasked does it read `mask_bits`, which may still be null.
  DN_DEVICE Batch(Walk& walk, const uint8_t* mask_bits) : whole_(walk.plan.aligned) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      spots[i] = walk.next();
      whole_ &= (spots[i].size & (kLanes<T> - 1)) == 0;
      const auto index = static_cast<uint64_t>(spots[i].index);
      const bool selects = kMasked && mask_bits && spots[i].size != 0;
      selected_[i] = selects ? mask_bits[index / kOctet] >> index % kOctet : ~0u;
    }
  }

  // Zero where the mask leaves an element out, whatever it held.
  template <class A>
  DN_DEVICE void keep(int i, A (&values)[kLanes<T>]) const {
#pragma unroll
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      if (kMasked && !(selected_[i] & 1u << lane)) values[lane] = 0;
    }
  }

  // One branch for all the loads, so that none waits for another.
  template <class... Sources>
  DN_DEVICE void load(Sources&... sources) const {
    if (whole_) {
      (load_from<true>(sources), ...);
    } else {
      (load_from<false>(sources), ...);
    }
  }

  DN_DEVICE void store(void* data, int i, const Pack<T>& pack) const {
    if (spots[i].size == 0) return;
    T* to = static_cast<T*>(data) + spots[i].index;
    whole_ ? pack.store(to) : pack.store_some(to, spots[i].size);
  }

  // Calls visit(i, spot) for each pack that a reduction counts. Where no pack is cut, the compiler
  // sees that, and drops the lane masks.
  template <class Visit>
  DN_DEVICE void for_each_counted(const Plan& plan, Visit visit) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (spots[i].size == 0) continue;
      const Spot cut{spots[i].index, spots[i].size, spots[i].lanes & selected_[i]};
      const Spot uncut{spots[i].index, kLanes<T>, first_lanes(kLanes<T>)};
      kMasked || plan.ragged ? visit(i, cut) : visit(i, uncut);
    }
  }

 private:
  template <bool kWhole>
  DN_DEVICE void load_from(Source& source) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!source.data || spots[i].size == 0) continue;
      const T* from = static_cast<const T*>(source.data) + spots[i].index;
      if constexpr (kWhole) {
        source.packs[i].template load<Walk::kReuse>(from);
      } else {
        source.packs[i].load_some(from, spots[i].size);
      }
    }
  }

  bool whole_;
  unsigned selected_[kCount];
};

// A mask and learned slopes cost registers, so each phase has a general kernel that serves them.
inline bool is_general(const NormProblem& problem) {
  return problem.mask || is_learned(problem.activation);
}

// The fewest blocks that the compiler must leave room for on a multiprocessor. Three blocks of four
// loads per thread keep 48 KB in flight, and leave a thread 80 registers. `kHeavy` kernels need
// more.
template <class T, bool kHeavy = false>
inline constexpr int kResidentBlocks = kHeavy || sizeof(T) == 8 ? 2 : 3;

template <class T>
struct Tag {
  using type = T;
};

// Calls visit(plan, Tag<the walk that the plan calls for>). The plan still needs `fill_gpu`.
template <class T, Purpose kPurpose, class Visit>
void visit_plan(const Shape& shape, bool aligned, Visit visit) {
  const Plan plan = make_plan(shape, kLanes<T>, aligned);
  plan.planes ? visit(plan, Tag<PlaneWalk<T, kPurpose>>{})
              : visit(plan, Tag<ColumnWalk<T, kPurpose>>{});
}

// Completes `plan` for as many blocks of `kernel` as the GPU holds, and returns their grid.
template <class Kernel>
Grid fill_gpu(const Device& device, Plan& plan, Kernel kernel, size_t shared_bytes) {
  split_tracks(plan, device.resident_blocks(kernel, plan.threads, shared_bytes));
  return {int64_t{plan.tracks} * plan.splits, plan.threads, shared_bytes};
}

}  // namespace dnnl_norm::gpu
