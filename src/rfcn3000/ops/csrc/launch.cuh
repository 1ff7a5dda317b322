// Warp constants and the kernel launcher for the CUDA kernels.
#pragma once

#include <cuda_runtime.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/accelerator.h>

#include "tensors.h"

namespace rfcn3000 {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;

__device__ inline int lane() { return threadIdx.x % kWarp; }

// Launches kernel on torch's current stream for the device of device_source.
template <typename Kernel, typename... Arguments>
void launch(Kernel kernel, int64_t block_count, int block_size, const Tensor& device_source, Arguments... arguments) {
  if (block_count == 0) return;
  STD_TORCH_CHECK(block_count <= INT32_MAX, "The input requires ", block_count,
                  " blocks, which exceeds the CUDA grid limit");
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device_source.get_device_index(), &stream));
  kernel<<<unsigned(block_count), block_size, 0, static_cast<cudaStream_t>(stream)>>>(arguments...);
  const cudaError_t error = cudaGetLastError();
  STD_TORCH_CHECK(error == cudaSuccess, "An rfcn3000 CUDA kernel failed to launch: ", cudaGetErrorString(error));
}

}  // namespace rfcn3000
