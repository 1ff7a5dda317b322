// Summed-area tables for kLanes channels at once. With a table, the cost of a bin is independent of its size.
#pragma once

#include <algorithm>
#include <memory>

#include "bins.h"

namespace rfcn3000 {

constexpr int kLanes = 4;

// A SIMD vector with one value per channel. Double precision limits the cancellation error between table entries.
typedef double Lanes __attribute__((vector_size(kLanes * sizeof(double))));

#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
typedef int64_t LaneIndices __attribute__((vector_size(sizeof(Lanes))));
#define SHUFFLE(first, second, ...) __builtin_shuffle(first, second, LaneIndices{__VA_ARGS__})
#endif

// The rounding error of a table is about 2^-53 of the magnitudes summed into it, and an infinity or NaN
// would propagate to other bins. Channels whose sum exceeds this limit are therefore summed directly.
constexpr double kMaxTableSum = 1073741824.0;  // 2^30

// Calls visit(index, coefficient) for the entries of a prefix sum that give the span's mean.
template <bool kArea, typename Visit>
inline void for_each_tap(const Span& span, Visit visit) {
  visit(span.begin, -span.first);
  visit(span.end, span.last);
  if (kArea && span.end > 0) {
    visit(span.begin + 1, span.first - span.inner);
    visit(span.end - 1, span.inner - span.last);
  }
}

inline void transpose_lanes(const Lanes* rows, Lanes* columns) {
  const Lanes even_low = SHUFFLE(rows[0], rows[1], 0, 4, 2, 6), odd_low = SHUFFLE(rows[0], rows[1], 1, 5, 3, 7);
  const Lanes even_high = SHUFFLE(rows[2], rows[3], 0, 4, 2, 6), odd_high = SHUFFLE(rows[2], rows[3], 1, 5, 3, 7);
  columns[0] = SHUFFLE(even_low, even_high, 0, 1, 4, 5), columns[1] = SHUFFLE(odd_low, odd_high, 0, 1, 4, 5);
  columns[2] = SHUFFLE(even_low, even_high, 2, 3, 6, 7), columns[3] = SHUFFLE(odd_low, odd_high, 2, 3, 6, 7);
}

enum class FeatureLayout { kPlanar, kChannelsLast, kStrided };

// Reads kLanes score maps, one per lane, with the widest loads that their layout allows.
template <typename T, FeatureLayout kLayout>
struct FeatureReader {
  const T* features[kLanes];
  int64_t row_stride, column_stride;

  static void load_adjacent(const T* source, Lanes& values) {
    values = Lanes{double(source[0]), double(source[1]), double(source[2]), double(source[3])};
  }

  void load_pixel(int64_t y, int64_t x, Lanes& values) const {
    const int64_t offset = y * row_stride + x * column_stride;
    if (kLayout == FeatureLayout::kChannelsLast) {
      // The hardware prefetcher ignores such long strides.
      __builtin_prefetch(features[0] + offset + 12 * column_stride);
      return load_adjacent(features[0] + offset, values);
    }
    values = Lanes{double(features[0][offset]), double(features[1][offset]), double(features[2][offset]),
                   double(features[3][offset])};
  }

  void load_four_pixels(int64_t y, int64_t x, Lanes* values) const {
    if (kLayout != FeatureLayout::kPlanar) {
      for (int i = 0; i < kLanes; ++i) load_pixel(y, x + i, values[i]);
      return;
    }
    Lanes channel_rows[kLanes];  // Four consecutive pixels of each score map, before the transpose.
    for (int lane = 0; lane < kLanes; ++lane) load_adjacent(features[lane] + y * row_stride + x, channel_rows[lane]);
    transpose_lanes(channel_rows, values);
  }
};

class SummedAreaTable {
 public:
  SummedAreaTable(int32_t height, int32_t width)
      : height_(height), width_(width), pitch_((width_ + 1) * kLanes), values_(new Entry[size()]) {}

  Lanes* get_row(int64_t y) const { return reinterpret_cast<Lanes*>(values_.get()) + y * (width_ + 1); }
  void clear() { std::fill_n(values_.get(), size(), Entry{}); }

  // Sets entry (y, x) to the sum of the pixels above and left of it. Returns whether the sums are below kMaxTableSum.
  template <typename Reader>
  bool build(const Reader reader) {
    std::fill_n(values_.get(), width_ + 1, Entry{});
    int64_t y = 0;
    for (; y + 2 <= height_; y += 2) add_rows<2>(y, reader);  // Two independent sums hide the add latency.
    if (y < height_) add_rows<1>(y, reader);

    Lanes sum_of_squares = {};  // Every pixel is summed into the last row and the last column.
    for (int64_t x = 1; x <= width_; ++x) sum_of_squares += get_row(height_)[x] * get_row(height_)[x];
    for (y = 1; y < height_; ++y) sum_of_squares += get_row(y)[width_] * get_row(y)[width_];
    return sum_of_squares[0] + sum_of_squares[1] + sum_of_squares[2] + sum_of_squares[3] < kMaxTableSum * kMaxTableSum;
  }

  template <bool kArea>
  double compute_mean(const Span& rows, const Span& columns, int lane) const {
    if (!kArea) {
      const double* origin = reinterpret_cast<const double*>(values_.get()) + lane;
      const double *left = origin + int64_t(columns.begin) * kLanes, *right = origin + int64_t(columns.end) * kLanes;
      const int64_t top = rows.begin * pitch_, bottom = rows.end * pitch_;
      return ((right[bottom] - left[bottom]) - (right[top] - left[top])) * (rows.inner * columns.inner);
    }
    double total = 0;
    for_each_corner<kArea>(rows, columns, [&](Lanes& entry, double tap) { total += tap * entry[lane]; });
    return total;
  }

  template <bool kArea, typename Visit>
  void for_each_corner(const Span& rows, const Span& columns, Visit visit) const {
    for_each_tap<kArea>(rows, [&](int32_t y, double row_tap) {
      Lanes* entries = get_row(y);
      for_each_tap<kArea>(columns, [&](int32_t x, double tap) { visit(entries[x], row_tap * tap); });
    });
  }

  // The adjoint of build: converts values added at bin corners to a value per pixel of row y. Call it in row order.
  void integrate_row(int64_t y) {
    Lanes *entries = get_row(y), prefix_sum = {};
    const Lanes* above = y > 0 ? get_row(y - 1) : nullptr;
    for (int64_t x = 0, width = width_; x < width; ++x) {
      prefix_sum += entries[x];
      entries[x] = above ? above[x] + prefix_sum : prefix_sum;
    }
  }

  // Copies row y to the rows of lane_count score maps. Magnitudes below min_magnitude become 0.
  template <typename T>
  void write_row(int64_t y, const Lanes& min_magnitude, T* const* targets, int lane_count,
                 int64_t column_stride) const {
    const Lanes* entries = get_row(y);
    const auto read_entry = [&](int64_t x, Lanes& values) {
      values = (entries[x] < min_magnitude) & (entries[x] > -min_magnitude) ? Lanes{} : entries[x];
    };
    Lanes pixels[kLanes], channel_rows[kLanes];
    int64_t x = 0;
    for (const int64_t end = column_stride == 1 && lane_count == kLanes ? width_ : 0; x + kLanes <= end; x += kLanes) {
      for (int i = 0; i < kLanes; ++i) read_entry(x + i, pixels[i]);
      transpose_lanes(pixels, channel_rows);
      for (int lane = 0; lane < kLanes; ++lane) store_adjacent(channel_rows[lane], targets[lane] + x);
    }
    for (; x < width_; ++x) {
      read_entry(x, pixels[0]);
      for (int lane = 0; lane < lane_count; ++lane) targets[lane][x * column_stride] = T(pixels[0][lane]);
    }
  }

 private:
  struct alignas(sizeof(Lanes)) Entry {  // A plain vector has only the baseline ISA's alignment.
    Lanes lanes;
  };

  template <typename T>
  static void store_adjacent(const Lanes& values, T* target) {
    for (int i = 0; i < kLanes; ++i) target[i] = T(values[i]);
  }

  static void store_adjacent(const Lanes& values, float* target) {
    typedef float Floats __attribute__((vector_size(kLanes * sizeof(float)), aligned(alignof(float))));
    *reinterpret_cast<Floats*>(target) = __builtin_convertvector(values, Floats);
  }

  template <int kRows, typename Reader>
  void add_rows(int64_t y, const Reader& reader) {
    const int64_t width = width_;
    Lanes *above = get_row(y), prefix_sum[kRows] = {}, pixels[kRows][kLanes] = {};
    const auto add_column = [&](int64_t x, int i) {
      Lanes entry = above[x + 1];
      for (int k = 0; k < kRows; ++k) above[(k + 1) * (width + 1) + x + 1] = entry += prefix_sum[k] += pixels[k][i];
    };
    for (int k = 0; k < kRows; ++k) get_row(y + 1 + k)[0] = Lanes{};
    int64_t x = 0;
    for (; x + kLanes <= width; x += kLanes) {
      for (int k = 0; k < kRows; ++k) reader.load_four_pixels(y + k, x, pixels[k]);
      for (int i = 0; i < kLanes; ++i) add_column(x + i, i);
    }
    for (; x < width; ++x) {
      for (int k = 0; k < kRows; ++k) reader.load_pixel(y + k, x, pixels[k][0]);
      add_column(x, 0);
    }
  }

  int64_t size() const { return (height_ + 1) * (width_ + 1); }

  int64_t height_, width_, pitch_;
  std::unique_ptr<Entry[]> values_;
};

}  // namespace rfcn3000
