// PSRoI pooling and voting on the CPU. Each task processes disjoint classes of one image, so no two threads
// write the same value, and results do not depend on the thread count.
#include "image_rois.h"
#include "summed_area.h"
#include "tensors.h"

namespace rfcn3000 {
namespace {

// Up to kLanes consecutive channels. Unused lanes repeat the last channel.
template <bool kArea>
struct ChannelTile {
  int lane_count;
  int64_t channel[kLanes], class_id[kLanes], offset[kLanes];
  Spans<kArea> rows[kLanes], columns[kLanes];

  ChannelTile(const PoolingParams& params, const ImageRois<kArea>& rois, const Strides& strides, int64_t first,
              int64_t end)
      : lane_count(int(std::min<int64_t>(kLanes, end - first))) {
    for (int lane = 0; lane < kLanes; ++lane) {
      channel[lane] = std::min(first + lane, end - 1);
      class_id[lane] = channel[lane] / params.bin_count();
      offset[lane] = channel[lane] * strides.channel;
      rows[lane] = rois.get_row_spans(params.get_bin_row(channel[lane]));
      columns[lane] = rois.get_column_spans(params, params.get_bin_column(channel[lane]));
    }
  }
};

// The channels [first, end) of one image: one class, or up to 16 if each has a single bin.
struct Task {
  int64_t batch_index, first, end;
};

template <bool kArea, typename Function>
void run_tasks(const PoolingParams& params, Function function) {
  const std::vector<ImageRois<kArea>> rois_by_image = group_by_image<kArea>(params);
  const int64_t channels_per_task = params.bin_count() == 1 ? 16 : params.bin_count();
  const int64_t tasks_per_image = (params.channels + channels_per_task - 1) / channels_per_task;
  torch::stable::parallel_for(0, params.batch_size * tasks_per_image, 1, [&](int64_t begin, int64_t end) {
    SummedAreaTable table(params.height, params.width);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t batch_index = task / tasks_per_image, first = task % tasks_per_image * channels_per_task;
      function(Task{batch_index, first, std::min(first + channels_per_task, params.channels)},
               rois_by_image[batch_index], table);
    }
  });
}

// Calls function(task, the RoIs of its image, a reusable table) for every task, on torch's thread pool.
template <typename Function>
void for_each_task(const PoolingParams& params, Function function) {
  params.area ? run_tasks<true>(params, function) : run_tasks<false>(params, function);
}

template <FeatureLayout kLayout, typename T>
bool build_table_as(SummedAreaTable& table, const T* image, const Strides& strides, const int64_t* offset) {
  return table.build(FeatureReader<T, kLayout>{
      {image + offset[0], image + offset[1], image + offset[2], image + offset[3]}, strides.row, strides.column});
}

template <typename T, bool kArea>
bool build_table(SummedAreaTable& table, const T* image, const Strides& strides, const ChannelTile<kArea>& tile) {
  if (strides.column == 1) return build_table_as<FeatureLayout::kPlanar>(table, image, strides, tile.offset);
  if (strides.channel == 1 && tile.lane_count == kLanes)
    return build_table_as<FeatureLayout::kChannelsLast>(table, image, strides, tile.offset);
  return build_table_as<FeatureLayout::kStrided>(table, image, strides, tile.offset);
}

template <typename T, bool kArea>
VECTORIZED void run_forward_task(const PoolingParams& params, const Task& task, const ImageRois<kArea>& rois,
                                 SummedAreaTable& table, const T* features, const Strides& strides, T* output) {
  const T* image = features + task.batch_index * strides.image;
  const int64_t roi_count = rois.size();
  const bool averages_bins = params.vote && params.bin_count() > 1;
  std::vector<double> totals(averages_bins ? roi_count : 0);

  for (int64_t first = task.first; first < task.end; first += kLanes) {
    const ChannelTile<kArea> tile(params, rois, strides, first, task.end);
    const auto write_outputs = [&](auto compute_mean) {
      for (int lane = 0; lane < tile.lane_count; ++lane) {
        const Spans<kArea> rows = tile.rows[lane], columns = tile.columns[lane];
        if (averages_bins) {
          for (int64_t r = 0; r < roi_count; ++r) totals[r] += compute_mean(rows[r], columns[r], lane);
        } else {
          for (int64_t r = 0; r < roi_count; ++r)
            output[rois.indices[r] * params.channels + first + lane] = T(compute_mean(rows[r], columns[r], lane));
        }
      }
    };
    if (!rois.use_table || !build_table(table, image, strides, tile)) {
      write_outputs([&](const Span& rows, const Span& columns, int lane) {
        return compute_bin_mean<double>(image + tile.offset[lane], strides, rows, columns);
      });
    } else if (params.bin_count() > 1) {
      write_outputs([&](const Span& rows, const Span& columns, int lane) {
        return table.compute_mean<kArea>(rows, columns, lane);
      });
    } else {  // With a single bin, all lanes have the same spans.
      for (int64_t r = 0; r < roi_count; ++r) {
        Lanes means = {};
        table.for_each_corner<kArea>(tile.rows[0][r], tile.columns[0][r],
                                     [&](Lanes& entry, double tap) { means += tap * entry; });
        for (int lane = 0; lane < tile.lane_count; ++lane)
          output[rois.indices[r] * params.channels + first + lane] = T(means[lane]);
      }
    }
  }
  const int64_t class_count = params.class_count(), class_id = task.first / params.bin_count();
  for (size_t r = 0; r < totals.size(); ++r)
    output[rois.indices[r] * class_count + class_id] = T(totals[r] / params.bin_count());
}

template <typename T, bool kArea>
VECTORIZED void run_backward_task(const PoolingParams& params, const Task& task, const ImageRois<kArea>& rois,
                                  SummedAreaTable& table, const T* grad, const Strides& strides, T* grad_features) {
  T* image = grad_features + task.batch_index * strides.image;
  const int64_t grad_width = params.vote ? params.class_count() : params.channels;
  const double bin_weight = params.vote ? 1.0 / params.bin_count() : 1.0;

  for (int64_t first = task.first; first < task.end; first += kLanes) {
    const ChannelTile<kArea> tile(params, rois, strides, first, task.end);
    const auto for_each_bin = [&](auto visit) {
      for (int lane = 0; lane < tile.lane_count; ++lane) {
        const T* grads = grad + (params.vote ? tile.class_id[lane] : tile.channel[lane]);
        for (int64_t r = 0; r < rois.size(); ++r)
          visit(tile.rows[lane][r], tile.columns[lane][r], lane,
                bin_weight * double(grads[rois.indices[r] * grad_width]));
      }
    };
    double totals[kLanes] = {};
    bool use_table = rois.use_table;
    if (use_table) {
      table.clear();
      for_each_bin([&](const Span& rows, const Span& columns, int lane, double value) {
        totals[lane] += std::abs(value);
        table.for_each_corner<kArea>(rows, columns, [&](Lanes& entry, double tap) { entry[lane] += tap * value; });
      });
      for (double total : totals) use_table &= total < kMaxTableSum;
    }
    if (!use_table) {
      table.clear();
      for_each_bin([&](const Span& rows, const Span& columns, int lane, double value) {
        for_each_pixel<double>(
            rows, columns, [&](int32_t y, int32_t x, double weight) { table.get_row(y)[x][lane] += weight * value; });
      });
    }
    // Flush the rounding residue of cancelling corners, so that a pixel outside all bins gets a gradient of exactly 0.
    const Lanes rounding_error = use_table ? Lanes{totals[0], totals[1], totals[2], totals[3]} * 0x1p-49 : Lanes{};
    for (int64_t y = 0; y < params.height; ++y) {
      T* targets[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) targets[lane] = image + tile.offset[lane] + y * strides.row;
      if (use_table) table.integrate_row(y);
      table.write_row(y, rounding_error, targets, tile.lane_count, strides.column);
    }
  }
}

Tensor pool_forward(Tensor features, Tensor rois, int64_t bin_rows, int64_t bin_columns, double scale, bool area,
                    bool vote) {
  const PoolingParams params = create_params(features, rois, bin_rows, bin_columns, scale, area, vote);
  const Strides strides = get_strides(features);
  Tensor output = torch::stable::new_empty(features, get_output_shape(params));
  dispatch_element_type(features, [&](auto element) {
    using T = decltype(element);
    const T* source = static_cast<const T*>(features.const_data_ptr());
    T* target = static_cast<T*>(output.mutable_data_ptr());
    for_each_task(params, [&](const Task& task, const auto& image_rois, SummedAreaTable& table) {
      run_forward_task(params, task, image_rois, table, source, strides, target);
    });
  });
  return output;
}

Tensor pool_backward(Tensor grad, Tensor rois, Shape shape, bool channels_last, int64_t bin_rows, int64_t bin_columns,
                     double scale, bool area, bool vote) {
  Tensor grad_features = allocate_features(shape, grad.scalar_type(), grad, channels_last);
  const PoolingParams params = create_params(grad_features, rois, bin_rows, bin_columns, scale, area, vote);
  const Strides strides = get_strides(grad_features);
  grad = validate_gradient(grad, params);
  dispatch_element_type(grad, [&](auto element) {
    using T = decltype(element);
    const T* source = static_cast<const T*>(grad.const_data_ptr());
    T* target = static_cast<T*>(grad_features.mutable_data_ptr());
    for_each_task(params, [&](const Task& task, const auto& image_rois, SummedAreaTable& table) {
      run_backward_task(params, task, image_rois, table, source, strides, target);
    });
  });
  return grad_features;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(rfcn3000, CPU, library) {
  library.impl("ps_roi_pool", TORCH_BOX(&pool_forward));
  library.impl("ps_roi_pool_no_grad", TORCH_BOX(&pool_forward));
  library.impl("ps_roi_pool_backward", TORCH_BOX(&pool_backward));
}

}  // namespace rfcn3000
