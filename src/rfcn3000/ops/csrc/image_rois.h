// The RoIs of each image and their spans, precomputed once for all channels in the CPU kernels.
#pragma once

#include <torch/headeronly/util/Exception.h>

#include <memory>
#include <vector>

#include "bins.h"

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12
#define VECTORIZED __attribute__((flatten, target_clones("arch=x86-64-v3", "default")))
#else
#define VECTORIZED __attribute__((flatten))
#endif

namespace rfcn3000 {
namespace {

// The span of one bin for each RoI, as a structure of arrays. Rounded spans have uniform weights, so they store one.
template <bool kArea>
struct Spans {
  int32_t *begin, *end;
  double *inner, *first, *last;

  Span operator[](int64_t r) const {
    return {begin[r], end[r], kArea ? first[r] : inner[r], inner[r], kArea ? last[r] : inner[r]};
  }

  void compute_spans(const Extent* extents, int64_t count, int bin, int bin_count, int pixel_count) const {
#pragma omp simd
    for (int64_t r = 0; r < count; ++r) {
      const Span span = compute_span(kArea, {extents[r].start, extents[r].length}, bin, bin_count, pixel_count);
      begin[r] = span.begin, end[r] = span.end, inner[r] = span.inner;
      if (kArea) first[r] = span.first, last[r] = span.last;
    }
  }
};

template <bool kArea>
struct ImageRois {
  static constexpr int kWeightsPerSpan = kArea ? 3 : 1;
  std::vector<int64_t> indices;
  std::unique_ptr<int32_t[]> edges;
  std::unique_ptr<double[]> weights;
  bool use_table = false;

  int64_t size() const { return int64_t(indices.size()); }
  Spans<kArea> get_column_spans(const PoolingParams& params, int j) const { return get_row_spans(params.bin_rows + j); }
  Spans<kArea> get_row_spans(int i) const {
    int32_t* edge = edges.get() + 2 * i * size();
    double* weight = weights.get() + kWeightsPerSpan * i * size();
    return {edge, edge + size(), weight, weight + kWeightsPerSpan / 2 * size(),
            weight + (kWeightsPerSpan - 1) * size()};
  }
};

template <bool kArea>
VECTORIZED void precompute_spans(const PoolingParams& params, ImageRois<kArea>& rois) {
  const int64_t count = rois.size(), span_count = (params.bin_rows + params.bin_columns) * count;
  rois.edges.reset(new int32_t[2 * span_count]);
  rois.weights.reset(new double[rois.kWeightsPerSpan * span_count]);
  std::vector<Extent> x_extents(count), y_extents(count);
  for (int64_t r = 0; r < count; ++r)
    x_extents[r] = params.compute_extent(rois.indices[r], 0), y_extents[r] = params.compute_extent(rois.indices[r], 1);
  for (int i = 0; i < params.bin_rows; ++i)
    rois.get_row_spans(i).compute_spans(y_extents.data(), count, i, params.bin_rows, params.height);
  for (int j = 0; j < params.bin_columns; ++j)
    rois.get_column_spans(params, j).compute_spans(x_extents.data(), count, j, params.bin_columns, params.width);

  const Spans<kArea> rows = rois.get_row_spans(params.bin_rows / 2);
  const Spans<kArea> columns = rois.get_column_spans(params, params.bin_columns / 2);
  double direct_cycles = 0;  // Estimated cost of summing one channel directly. A table costs under 1 cycle per pixel.
  for (int64_t r = 0; r < count; ++r)
    direct_cycles += 30 + 4.0 * (rows.end[r] - rows.begin[r]) * (columns.end[r] - columns.begin[r]);
  rois.use_table = direct_cycles > double(params.height) * params.width;
}

template <bool kArea>
std::vector<ImageRois<kArea>> group_by_image(const PoolingParams& params) {
  std::vector<ImageRois<kArea>> rois_by_image(params.batch_size);
  for (auto& rois : rois_by_image) rois.indices.reserve(params.roi_count / params.batch_size);
  for (int64_t roi = 0; roi < params.roi_count; ++roi) {
    const int64_t batch_index = params.get_batch_index(roi);
    STD_TORCH_CHECK(batch_index >= 0, "Box ", roi, " has the batch index ", params.get_roi_field(roi, 0),
                    ", but the input's batch size is ", params.batch_size, ".");
    rois_by_image[batch_index].indices.push_back(roi);
  }
  for (auto& rois : rois_by_image) precompute_spans(params, rois);
  return rois_by_image;
}

}  // namespace
}  // namespace rfcn3000
