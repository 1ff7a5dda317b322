// Bin arithmetic for the CPU and CUDA kernels: the feature pixels that each bin covers, and their weights.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__ inline
#else
#define HOST_DEVICE inline
#endif

namespace rfcn3000 {

// Scaled coordinates are clamped to this magnitude, so arithmetic on rounded coordinates is exact in a double.
constexpr double kMaxCoordinate = 1099511627776.0;  // 2^40

HOST_DEVICE double clamp(double value, double low, double high) {
  value = value > low ? value : low;
  return value < high ? value : high;
}

// The pixels [begin, end) that a bin covers along one axis. Their weights sum to 1.
template <typename Real>
struct BasicSpan {
  int32_t begin, end;
  Real first, inner, last;  // The weights of the first pixel, each interior pixel, and the last pixel.

  HOST_DEVICE Real get_weight(int32_t pixel) const { return pixel == begin ? first : pixel == end - 1 ? last : inner; }
};
using Span = BasicSpan<double>;

// A box along one axis, in feature pixels. The span functions are branchless, so that loops over boxes vectorize.
struct Extent {
  double start, length;
};

HOST_DEVICE double round_half_away(double value) { return trunc(value + copysign(0.49999999999999994, value)); }

HOST_DEVICE Extent round_extent(double low, double high) {
  const double start = round_half_away(low), length = round_half_away(high) - start;
  return {start, length > 1 ? length : 1};
}

HOST_DEVICE Span compute_rounded_span(Extent box, int bin, int bin_count, int pixel_count) {
  // Multiplying first keeps the quotient exact whenever it is an integer.
  const double begin = clamp(box.start + floor(bin * box.length / bin_count), 0, pixel_count);
  const double end = clamp(box.start + ceil((bin + 1) * box.length / bin_count), 0, pixel_count);
  const double weight = end > begin ? 1 / (end - begin) : 0;
  return {int32_t(begin), int32_t(end), weight, weight, weight};
}

HOST_DEVICE Span compute_area_span(Extent box, int bin, int bin_count, int pixel_count) {
  const double from = clamp(box.start + bin * box.length / bin_count, 0, pixel_count);
  const double to = clamp(box.start + (bin + 1) * box.length / bin_count, 0, pixel_count);
  const double begin = to > from ? floor(from) : 0, end = to > from ? ceil(to) : 0;
  const double count = end - begin, unit = 1 / (to - from);
  // If count is 0 or 1, it is also the weight.
  return {int32_t(begin), int32_t(end), count > 1 ? (begin + 1 - from) * unit : count,
          count > 2 ? unit : count == 1 ? 1.0 : 0.0, count > 1 ? (to - (end - 1)) * unit : count};
}

HOST_DEVICE Span compute_span(bool area, Extent box, int bin, int bin_count, int pixel_count) {
  return area ? compute_area_span(box, bin, bin_count, pixel_count)
              : compute_rounded_span(box, bin, bin_count, pixel_count);
}

struct Strides {
  int64_t image, channel, row, column;
};

// The sizes and RoIs of one call. Bin (i, j) of class d reads channel (d * bin_rows + i) * bin_columns + j.
struct PoolingParams {
  int64_t batch_size, channels, roi_count;
  int32_t height, width, bin_rows, bin_columns;
  double scale;
  bool area, vote;
  const void* rois;  // [R, 5], contiguous
  bool rois_are_double;

  HOST_DEVICE int64_t bin_count() const { return int64_t(bin_rows) * bin_columns; }
  HOST_DEVICE int64_t class_count() const { return channels / bin_count(); }
  HOST_DEVICE int get_bin_row(int64_t channel) const { return int(channel / bin_columns % bin_rows); }
  HOST_DEVICE int get_bin_column(int64_t channel) const { return int(channel % bin_columns); }

  HOST_DEVICE double get_roi_field(int64_t roi, int field_index) const {
    return rois_are_double ? static_cast<const double*>(rois)[roi * 5 + field_index]
                           : static_cast<const float*>(rois)[roi * 5 + field_index];
  }

  // Returns -1 if the RoI's batch index is not an integer in [0, batch_size).
  HOST_DEVICE int64_t get_batch_index(int64_t roi) const {
    const double index = get_roi_field(roi, 0);
    return index >= 0 && index < batch_size && index == floor(index) ? int64_t(index) : -1;
  }

  // Axis 0 is x, and axis 1 is y. A NaN or infinite coordinate gives an empty extent.
  HOST_DEVICE Extent compute_extent(int64_t roi, int axis) const {
    const double low = get_roi_field(roi, 1 + axis), high = get_roi_field(roi, 3 + axis);
    if (!(low - low == 0 && high - high == 0)) return {0, 0};
    return area ? Extent{scale_coordinate(low), scale_coordinate(high) - scale_coordinate(low)}
                : round_extent(scale_coordinate(low), scale_coordinate(high));
  }

  // Scales in the boxes' own precision, so that coordinates round as in torchvision.
  HOST_DEVICE double scale_coordinate(double coordinate) const {
    return clamp(rois_are_double ? coordinate * scale : float(coordinate) * float(scale), -kMaxCoordinate,
                 kMaxCoordinate);
  }
};

// Calls visit(row, column, weight) for each pixel of a bin.
template <typename Real, typename Visit>
HOST_DEVICE void for_each_pixel(const BasicSpan<Real>& rows, const BasicSpan<Real>& columns, Visit visit) {
  for (int32_t y = rows.begin; y < rows.end; ++y)
    for (int32_t x = columns.begin; x < columns.end; ++x) visit(y, x, rows.get_weight(y) * columns.get_weight(x));
}

template <typename Real, typename T>
HOST_DEVICE Real compute_bin_mean(const T* score_map, const Strides& strides, const BasicSpan<Real>& rows,
                                  const BasicSpan<Real>& columns) {
  Real mean = 0;
  for_each_pixel<Real>(rows, columns, [&](int32_t y, int32_t x, Real weight) {
    mean += weight * Real(score_map[y * strides.row + x * strides.column]);
  });
  return mean;
}

}  // namespace rfcn3000
