// Argument validation, output allocation and dtype dispatch for the kernels.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>
#include <torch/headeronly/core/ScalarType.h>
#include <torch/headeronly/util/Exception.h>

#include <vector>

#include "bins.h"

namespace rfcn3000 {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Shape = std::vector<int64_t>;

// The Python wrappers report detailed errors. These checks prevent out-of-bounds access in a direct torch.ops call.
inline PoolingParams create_params(const Tensor& features, const Tensor& rois, int64_t bin_rows, int64_t bin_columns,
                                   double scale, bool area, bool vote) {
  STD_TORCH_CHECK(features.dim() == 4 && features.size(2) < INT32_MAX && features.size(3) < INT32_MAX,
                  "input must be [B, C, H, W]");
  STD_TORCH_CHECK(rois.dim() == 2 && rois.size(1) == 5 && rois.is_contiguous(), "boxes must be [R, 5]");
  const bool is_double = rois.scalar_type() == ScalarType::Double;
  STD_TORCH_CHECK(is_double || rois.scalar_type() == ScalarType::Float, "boxes must be float32 or float64");
  STD_TORCH_CHECK(features.is_cuda() == rois.is_cuda() && features.get_device_index() == rois.get_device_index(),
                  "input and boxes must be on the same device");
  STD_TORCH_CHECK(bin_rows > 0 && bin_columns > 0 && bin_rows <= 4096 && bin_columns <= 4096,
                  "output_size must be between 1 and 4096");
  STD_TORCH_CHECK(features.size(1) % (bin_rows * bin_columns) == 0, "channels must be a multiple of the bin count");
  return {features.size(0),
          features.size(1),
          rois.size(0),
          int32_t(features.size(2)),
          int32_t(features.size(3)),
          int32_t(bin_rows),
          int32_t(bin_columns),
          scale,
          area,
          vote,
          rois.const_data_ptr(),
          is_double};
}

inline Strides get_strides(const Tensor& features) {
  return {features.stride(0), features.stride(1), features.stride(2), features.stride(3)};
}

inline Shape get_output_shape(const PoolingParams& params) {
  if (params.vote) return {params.roi_count, params.class_count()};
  return {params.roi_count, params.class_count(), params.bin_rows, params.bin_columns};
}

inline Tensor validate_gradient(const Tensor& grad, const PoolingParams& params) {
  STD_TORCH_CHECK(Shape(grad.sizes().begin(), grad.sizes().end()) == get_output_shape(params),
                  "the gradient must have the output's shape");
  return torch::stable::contiguous(grad);
}

inline Tensor allocate_features(const Shape& shape, ScalarType type, const Tensor& device_source, bool channels_last) {
  using torch::headeronly::MemoryFormat;
  return torch::stable::empty(shape, type, std::nullopt, device_source.device(), std::nullopt,
                              channels_last ? MemoryFormat::ChannelsLast : MemoryFormat::Contiguous);
}

// Calls function with a value of the tensor's element type.
template <typename Function>
void dispatch_element_type(const Tensor& tensor, Function function) {
  switch (tensor.scalar_type()) {
    case ScalarType::Float:
      return function(float());
    case ScalarType::Double:
      return function(double());
    case ScalarType::Half:
      return function(torch::headeronly::Half());
    case ScalarType::BFloat16:
      return function(torch::headeronly::BFloat16());
    default:
      STD_TORCH_CHECK(false, "input must be float32, float64, float16 or bfloat16");
  }
}

}  // namespace rfcn3000
