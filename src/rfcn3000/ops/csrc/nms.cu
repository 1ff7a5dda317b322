// Greedy NMS on CUDA, with no host synchronization. One kernel serves both ops, which differ in their predicate.
#include "launch.cuh"

namespace rfcn3000 {
namespace {

constexpr int kThreadCount = 1024;

// Predicates take box indices within the image of the current thread block.
struct MatrixPredicate {
  const bool* matrix;  // [B, N, N]
  int64_t count;

  __device__ bool is_valid(int64_t) const { return true; }
  __device__ bool suppresses(int64_t i, int64_t j) const { return matrix[(blockIdx.x * count + i) * count + j]; }
};

struct IouPredicate {
  const float* boxes;  // [B, N, 4]
  int64_t count;
  double iou_threshold;

  __device__ const float* get_box(int64_t i) const { return boxes + 4 * (blockIdx.x * count + i); }
  __device__ bool is_valid(int64_t i) const {
    const float* box = get_box(i);
    return box[2] > box[0] && box[3] > box[1];
  }
  __device__ bool suppresses(int64_t i, int64_t j) const {
    const float *a = get_box(i), *b = get_box(j);
    const float width = fminf(a[2], b[2]) - fmaxf(a[0], b[0]), height = fminf(a[3], b[3]) - fmaxf(a[1], b[1]);
    if (width <= 0 || height <= 0) return false;
    const float areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]);
    return width * height / (areas - width * height) > iou_threshold;
  }
};

// One block per image. A warp resolves 32 boxes among themselves, then all threads apply those to the later boxes.
// With `indices` [B, max_count], it writes the kept indices there, followed by -1, and stops at max_count.
template <typename Predicate>
__global__ __launch_bounds__(kThreadCount) void nms_kernel(Predicate predicate, bool* keep, int64_t* indices,
                                                           int64_t max_count) {
  __shared__ unsigned kept_lanes;
  const int64_t count = predicate.count;
  keep += blockIdx.x * count;
  for (int64_t box = threadIdx.x; box < count; box += blockDim.x) keep[box] = predicate.is_valid(box);
  int64_t kept_count = 0;
  for (int64_t first = 0; first < count && kept_count < max_count; first += kWarp) {
    const auto find_suppressors = [&](int64_t box, unsigned candidates) {
      unsigned suppressors = 0;
#pragma unroll 8
      for (int i = 0; i < kWarp; ++i)
        if (candidates >> i & 1) suppressors |= unsigned(predicate.suppresses(first + i, box)) << i;
      return suppressors;
    };
    __syncthreads();
    if (threadIdx.x < kWarp) {
      const int64_t box = first + lane();
      const bool is_candidate = box < count && keep[box];
      const unsigned earlier_lanes = (1u << lane()) - 1;
      const unsigned suppressors = is_candidate ? find_suppressors(box, earlier_lanes) : 0;
      unsigned kept = 0, previous;
      do {
        previous = kept;
        kept = __ballot_sync(kAllLanes, is_candidate && !(suppressors & previous));
      } while (kept != previous);
      const bool is_kept = kept >> lane() & 1;
      const int64_t rank = kept_count + __popc(kept & earlier_lanes);
      if (box < count) keep[box] = is_kept;
      if (indices && is_kept && rank < max_count) indices[blockIdx.x * max_count + rank] = box;
      if (lane() == 0) kept_lanes = kept;
    }
    __syncthreads();
    kept_count += __popc(kept_lanes);
    for (int64_t box = first + kWarp + threadIdx.x; box < count; box += blockDim.x)
      if (keep[box] && find_suppressors(box, kept_lanes)) keep[box] = false;
  }
  if (!indices) return;
  for (int64_t rank = kept_count + threadIdx.x; rank < max_count; rank += blockDim.x)
    indices[blockIdx.x * max_count + rank] = -1;
}

Tensor nms_from_matrix(Tensor matrix) {
  STD_TORCH_CHECK(matrix.dim() == 3 && matrix.size(1) == matrix.size(2) && matrix.scalar_type() == ScalarType::Bool,
                  "suppression_matrix must be bool [B, N, N]");
  const torch::stable::accelerator::DeviceGuard guard(matrix.get_device_index());
  matrix = torch::stable::contiguous(matrix);
  Tensor keep = torch::stable::new_empty(matrix, {matrix.size(0), matrix.size(1)});
  const MatrixPredicate predicate{static_cast<const bool*>(matrix.const_data_ptr()), matrix.size(1)};
  launch(nms_kernel<MatrixPredicate>, matrix.size(0), kThreadCount, matrix, predicate,
         static_cast<bool*>(keep.mutable_data_ptr()), static_cast<int64_t*>(nullptr), predicate.count);
  return keep;
}

Tensor nms_top_k(Tensor boxes, double iou_threshold, int64_t max_count) {
  STD_TORCH_CHECK(boxes.dim() == 3 && boxes.size(2) == 4 && boxes.is_contiguous() &&
                      boxes.scalar_type() == ScalarType::Float,
                  "boxes must be contiguous float32 [B, N, 4]");
  const torch::stable::accelerator::DeviceGuard guard(boxes.get_device_index());
  Tensor keep = torch::stable::new_empty(boxes, {boxes.size(0), boxes.size(1)}, ScalarType::Bool);
  Tensor indices = torch::stable::new_empty(boxes, {boxes.size(0), max_count}, ScalarType::Long);
  const IouPredicate predicate{static_cast<const float*>(boxes.const_data_ptr()), boxes.size(1), iou_threshold};
  launch(nms_kernel<IouPredicate>, boxes.size(0), kThreadCount, boxes, predicate,
         static_cast<bool*>(keep.mutable_data_ptr()), static_cast<int64_t*>(indices.mutable_data_ptr()), max_count);
  return indices;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(rfcn3000, CUDA, library) {
  library.impl("nms_from_matrix", TORCH_BOX(&nms_from_matrix));
  library.impl("nms_top_k", TORCH_BOX(&nms_top_k));
}

}  // namespace rfcn3000
