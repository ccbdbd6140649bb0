// How a norm kernel's blocks divide a tensor.
//
// Packs lie at multiples of their size from the tensor's start, whatever its shape or address. The
// packs of an octet, eight elements that share a workspace byte, go to neighbouring threads.
//
// Planes:  a block has one channel, and its threads run along that channel's planes.
// Columns: the tensor is a matrix whose rows hold whole octets and repeat the channel pattern. A
//          block has a strip of it, and each thread runs down one column of packs. This serves
//          channels-last, and planes too short to fill a cache line. Each sample is such a matrix.
//
// A channel or a strip is a track. In one pass, a block takes one pack per thread. A track's passes
// are split among enough blocks to fill the GPU.
#pragma once

#include "common/norm.h"

namespace dnnl_norm::gpu {

inline constexpr int kOctet = 8;

// Every block makes a multiple of this many passes, so that kernels can unroll without a tail.
inline constexpr int kPassesPerStep = 4;

// Bounds the rounding error of a thread's sums, which are kept in float.
inline constexpr int kMostPassesPerBlock = 128;

struct Plan {
  Shape shape;
  int64_t numel, per_sample;
  bool planes;
  bool aligned;  // Every tensor can be accessed by packs.
  bool ragged;   // Some packs are cut by the end of a plane, or of the tensor.
  int threads;
  unsigned tracks, splits;
  unsigned strips;  // Columns: the tracks of one sample.
  int64_t passes;   // Of a whole track.
  int passes_per_block;
  // Columns: a row's length. Planes: the length of the most octets that touch one plane.
  int64_t width;
  // What one pass covers. Columns: `rows` by `columns` packs. Planes: `rows` planes, and `columns`
  // elements more.
  int rows, columns;
};

// All but `splits` and `passes_per_block`, which depend on the kernel.
Plan make_plan(const Shape& shape, int lanes, bool aligned);

// Sets those two. `resident` is how many of the kernel's blocks the whole GPU holds at once.
void split_tracks(Plan& plan, int64_t resident);

}  // namespace dnnl_norm::gpu
