// SyncBatchNorm's merge of every rank's statistics, for host and device. The steps and their order
// are those of _sync/reference.py, so that a rank without our kernels gets the same bits.
#pragma once

#include "common/norm.h"

namespace dnnl_norm {

struct MergedChannel {
  double count, mean, variance;  // A count of NaN is how a rank reports a failure.
};

struct Merge {
  int64_t ranks, channels;  // There is at least one of each.
  const double* rows;       // For each rank: its count, its means, and its biased variances.
  double* stats;            // Receives the means, then the biased variances.
  double* count;
  bool* accepted;                                // Whether no rank has reported a failure.
  ChannelVector running_mean, running_variance;  // If present, they are updated.
  double momentum;
  Counter counter;

  // Writes one channel's part of the three results, and returns it.
  DN_INLINE MergedChannel merge_channel(int64_t channel) const {
    const int64_t width = 1 + 2 * channels, mean_at = 1 + channel, variance_at = mean_at + channels;
    const double *const end = rows + ranks * width, *largest = rows;
    double total = 0;
    for (const double* row = rows; row < end; row += width) {
      total += *row;
      if (*row > *largest) largest = row;
    }
    // Around the mean of a rank that has data, so that a large mean costs no accuracy.
    const double pivot = largest[mean_at], everyone = divisor(total);
    double offset = 0, variance = 0;
    for (const double* row = rows; row < end; row += width) {
      offset += *row / everyone * (row[mean_at] - pivot);
    }
    for (const double* row = rows; row < end; row += width) {
      const double share = *row / everyone, deviation = row[mean_at] - pivot - offset;
      variance += share * row[variance_at] + share * deviation * deviation;
    }
    stats[channel] = pivot + offset;
    stats[channels + channel] = variance;
    if (channel == 0) *count = total, *accepted = total >= 0;
    return {total, pivot + offset, variance};
  }
};

}  // namespace dnnl_norm
