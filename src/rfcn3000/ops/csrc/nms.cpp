// Greedy NMS on boxes sorted by descending score. Each box is compared with the kept boxes only, in a SIMD loop.
#include <algorithm>

#include "tensors.h"

namespace rfcn3000 {
namespace {

// Writes the indices of the first max_count kept boxes, followed by -1.
void suppress_boxes(const float* boxes, int64_t box_count, double iou_threshold, int64_t max_count, int64_t* indices) {
  std::fill_n(indices, max_count, -1);
  std::vector<float> left, top, right, bottom;
  for (int64_t index = 0; index < box_count && int64_t(left.size()) < max_count; ++index) {
    const float* box = boxes + 4 * index;
    const float x1 = box[0], y1 = box[1], x2 = box[2], y2 = box[3], area = (x2 - x1) * (y2 - y1);
    if (!(x2 > x1 && y2 > y1)) continue;
    float max_iou = 0;
#pragma omp simd reduction(max : max_iou)
    for (size_t k = 0; k < left.size(); ++k) {
      const float l = left[k], t = top[k], r = right[k], b = bottom[k];
      const float width = (r < x2 ? r : x2) - (l > x1 ? l : x1), height = (b < y2 ? b : y2) - (t > y1 ? t : y1);
      const float intersection = (width > 0 ? width : 0) * (height > 0 ? height : 0);
      const float iou = intersection / ((r - l) * (b - t) + area - intersection);
      max_iou = iou > max_iou ? iou : max_iou;
    }
    if (max_iou > iou_threshold) continue;
    indices[left.size()] = index;
    left.push_back(x1), top.push_back(y1), right.push_back(x2), bottom.push_back(y2);
  }
}

Tensor nms_top_k(Tensor boxes, double iou_threshold, int64_t max_count) {
  STD_TORCH_CHECK(boxes.dim() == 3 && boxes.size(2) == 4 && boxes.is_contiguous() &&
                      boxes.scalar_type() == ScalarType::Float,
                  "boxes must be contiguous float32 [B, N, 4]");
  Tensor output = torch::stable::new_empty(boxes, {boxes.size(0), max_count}, ScalarType::Long);
  const float* data = static_cast<const float*>(boxes.const_data_ptr());
  int64_t* indices = static_cast<int64_t*>(output.mutable_data_ptr());
  const int64_t box_count = boxes.size(1);
  torch::stable::parallel_for(0, boxes.size(0), 1, [&](int64_t begin, int64_t end) {
    for (int64_t image = begin; image < end; ++image)
      suppress_boxes(data + 4 * image * box_count, box_count, iou_threshold, max_count, indices + image * max_count);
  });
  return output;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(rfcn3000, CPU, library) { library.impl("nms_top_k", TORCH_BOX(&nms_top_k)); }

}  // namespace rfcn3000
