// PSRoI pooling and voting on CUDA by direct summation, on torch's current stream and without host
// synchronization. An invalid batch index therefore cannot raise an error: that RoI gives NaN and no gradient.
#include <type_traits>

#include "launch.cuh"
#include "tensors.h"

namespace rfcn3000 {
namespace {

constexpr int kBlockSize = 256;

template <typename T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

// A warp processes one RoI and a group of channels: one class's bins, or 32 classes that have one bin each.
HOST_DEVICE int get_group_size(const PoolingParams& params) {
  return params.bin_count() > 1 ? int(params.bin_count()) : kWarp;
}

// The spans of an RoI. Each lane computes one, and other lanes read it with a warp shuffle.
template <typename Real>
class SharedSpans {
 public:
  __device__ SharedSpans(const PoolingParams& params, int64_t roi)
      : params_(params), roi_(roi), lane_span_(compute_bin_span(lane() / kMaxSharedBins, lane() % kMaxSharedBins)) {}

  // Axis 0 is x, and axis 1 is y. All lanes must call this together.
  __device__ BasicSpan<Real> get_span(int axis, int bin) const {
    if (params_.bin_rows > kMaxSharedBins || params_.bin_columns > kMaxSharedBins) return compute_bin_span(axis, bin);
    const auto shuffle = [&](auto value) { return __shfl_sync(kAllLanes, value, axis * kMaxSharedBins + bin); };
    return {shuffle(lane_span_.begin), shuffle(lane_span_.end), shuffle(lane_span_.first), shuffle(lane_span_.inner),
            shuffle(lane_span_.last)};
  }

 private:
  static constexpr int kMaxSharedBins = kWarp / 2;

  __device__ BasicSpan<Real> compute_bin_span(int axis, int bin) const {
    const int bin_count = axis ? params_.bin_rows : params_.bin_columns;
    const int pixel_count = axis ? params_.height : params_.width;
    const Span span = compute_span(params_.area, params_.compute_extent(roi_, axis), bin, bin_count, pixel_count);
    return {span.begin, span.end, Real(span.first), Real(span.inner), Real(span.last)};
  }

  const PoolingParams& params_;
  const int64_t roi_;
  const BasicSpan<Real> lane_span_;
};

// Calls visit(roi, batch_index, channel, rows, columns) for each bin, then finish(roi, group) on all lanes.
// Consecutive warps process the same channels, which keeps them in cache.
template <typename Real, typename Visit, typename Finish>
__device__ void for_each_bin(const PoolingParams& params, Visit visit, Finish finish) {
  const int64_t warp = int64_t(blockIdx.x) * (kBlockSize / kWarp) + threadIdx.x / kWarp;
  const int64_t group = warp / params.roi_count;
  const int64_t roi = warp % params.roi_count, batch_index = params.get_batch_index(roi);
  const int group_size = get_group_size(params);
  if (group * group_size >= params.channels) return;
  const SharedSpans<Real> spans(params, roi);
  for (int channel_offset = lane(); channel_offset - lane() < group_size; channel_offset += kWarp) {
    const int bin = channel_offset < params.bin_count() ? channel_offset : 0;
    const auto rows = spans.get_span(1, bin / params.bin_columns);
    const auto columns = spans.get_span(0, bin % params.bin_columns);
    const int64_t channel = group * group_size + channel_offset;
    if (channel_offset < group_size && channel < params.channels) visit(roi, batch_index, channel, rows, columns);
  }
  finish(roi, group);
}

template <typename T>
__global__ void pool_forward_kernel(PoolingParams params, const T* __restrict__ features, Strides strides, T* output) {
  using Real = Accumulator<T>;
  const bool averages_bins = params.vote && params.bin_count() > 1;
  Real total = 0;
  for_each_bin<Real>(
      params,
      [&](int64_t roi, int64_t batch_index, int64_t channel, const auto& rows, const auto& columns) {
        const int64_t offset = batch_index * strides.image + channel * strides.channel;
        const Real mean = batch_index < 0 ? NAN : compute_bin_mean<Real>(features + offset, strides, rows, columns);
        total += mean;
        if (!averages_bins) output[roi * params.channels + channel] = T(mean);
      },
      [&](int64_t roi, int64_t group) {
        if (!averages_bins) return;
        for (int lane_offset = kWarp / 2; lane_offset > 0; lane_offset /= 2)
          total += __shfl_down_sync(kAllLanes, total, lane_offset);
        if (lane() == 0) output[roi * params.class_count() + group] = T(total / params.bin_count());
      });
}

template <typename T>
__global__ void pool_backward_kernel(PoolingParams params, const T* grad, Strides strides,
                                     Accumulator<T>* grad_features) {
  using Real = Accumulator<T>;
  for_each_bin<Real>(
      params,
      [&](int64_t roi, int64_t batch_index, int64_t channel, const auto& rows, const auto& columns) {
        if (batch_index < 0) return;
        const int64_t output_index = roi * params.channels + channel;
        const Real value =
            params.vote ? Real(grad[output_index / params.bin_count()]) / params.bin_count() : Real(grad[output_index]);
        Real* grad_map = grad_features + batch_index * strides.image + channel * strides.channel;
        for_each_pixel<Real>(rows, columns, [&](int32_t y, int32_t x, Real weight) {
          atomicAdd(grad_map + y * strides.row + x * strides.column, weight * value);
        });
      },
      [](int64_t, int64_t) {});
}

int64_t get_block_count(const PoolingParams& params) {
  const int64_t group_count = (params.channels + get_group_size(params) - 1) / get_group_size(params);
  return (params.roi_count * group_count * kWarp + kBlockSize - 1) / kBlockSize;
}

Tensor pool_forward(Tensor features, Tensor rois, int64_t bin_rows, int64_t bin_columns, double scale, bool area,
                    bool vote) {
  const PoolingParams params = create_params(features, rois, bin_rows, bin_columns, scale, area, vote);
  const torch::stable::accelerator::DeviceGuard guard(features.get_device_index());
  Tensor output = torch::stable::new_empty(features, get_output_shape(params));
  dispatch_element_type(features, [&](auto element) {
    using T = decltype(element);
    launch(pool_forward_kernel<T>, get_block_count(params), kBlockSize, features, params,
           static_cast<const T*>(features.const_data_ptr()), get_strides(features),
           static_cast<T*>(output.mutable_data_ptr()));
  });
  return output;
}

Tensor pool_backward(Tensor grad, Tensor rois, Shape shape, bool channels_last, int64_t bin_rows, int64_t bin_columns,
                     double scale, bool area, bool vote) {
  const ScalarType type = grad.scalar_type();
  Tensor grad_features =
      allocate_features(shape, type == ScalarType::Double ? type : ScalarType::Float, grad, channels_last);
  const PoolingParams params = create_params(grad_features, rois, bin_rows, bin_columns, scale, area, vote);
  const torch::stable::accelerator::DeviceGuard guard(grad.get_device_index());
  torch::stable::zero_(grad_features);
  grad = validate_gradient(grad, params);
  dispatch_element_type(grad, [&](auto element) {
    using T = decltype(element);
    launch(pool_backward_kernel<T>, get_block_count(params), kBlockSize, grad, params,
           static_cast<const T*>(grad.const_data_ptr()), get_strides(grad_features),
           static_cast<Accumulator<T>*>(grad_features.mutable_data_ptr()));
  });
  return torch::stable::to(grad_features, type);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(rfcn3000, CUDA, library) {
  library.impl("ps_roi_pool", TORCH_BOX(&pool_forward));
  library.impl("ps_roi_pool_no_grad", TORCH_BOX(&pool_forward));
  library.impl("ps_roi_pool_backward", TORCH_BOX(&pool_backward));
}

}  // namespace rfcn3000
