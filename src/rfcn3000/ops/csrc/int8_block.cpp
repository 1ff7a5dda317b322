// ConvNeXt's block and downsampling layer, fused and in int8. ops/int8_block.py quantizes and packs the weights.
// Each output pixel is computed independently, so results do not depend on the thread count.
#include <algorithm>
#include <cstring>
#include <memory>

#include "tensors.h"

#if defined(__x86_64__) && defined(__GNUC__) && !defined(__clang__)
#include <immintrin.h>

#define UNROLLED _Pragma("GCC unroll 16")

namespace rfcn3000 {
namespace {

constexpr int kKernelSize = 7;
constexpr int kPanelWidth = 16;                          // Output channels per packed weight panel.
constexpr int64_t kChunkSize = 384;                      // Hidden units that share a quantization scale.
constexpr int64_t kMinTileSize = 8, kMaxTileSize = 128;  // Pixels per tile.
constexpr float kEpsilon = 1e-6f;

struct QuantizedLinear {
  const int8_t* weights;    // [chunks, outputs / kPanelWidth, inputs / 4, kPanelWidth, 4]
  const float* parameters;  // [chunks, 3, outputs]: scales, weight sums and biases
  int64_t outputs;

  QuantizedLinear get_chunk(int64_t chunk, int64_t inputs) const {
    return {weights + chunk * outputs * inputs, parameters + chunk * 3 * outputs, outputs};
  }
  const float* scales() const { return parameters; }
  const float* weight_sums() const { return parameters + outputs; }
  const float* biases() const { return parameters + 2 * outputs; }
};

struct BlockParams {
  const float* input;
  float* output;
  int64_t height, width, channels, chunk_count;
  const float* filters;  // [kKernelSize * kKernelSize + 2, channels]
  QuantizedLinear fc1, fc2;

  const float* convolution_bias() const { return filters + kKernelSize * kKernelSize * channels; }
  const float* norm_weight() const { return convolution_bias() + channels; }
};

struct DownsampleParams {
  const float* input;
  float* output;
  int64_t output_width, channels;
  const float* norm_weight;
  QuantizedLinear linear;  // Its input is a 2 x 2 patch.
};

// Divides pixels into tiles of about equal size.
inline int64_t compute_tile_size(int64_t pixel_count) {
  const int64_t tile_count = (pixel_count + kMaxTileSize - 1) / kMaxTileSize;
  return ((pixel_count - 1) / tile_count / kMinTileSize + 1) * kMinTileSize;
}

struct AlignedDeleter {
  void operator()(void* memory) const { ::operator delete[](memory, std::align_val_t(64)); }
};

template <typename T>
std::unique_ptr<T[], AlignedDeleter> allocate_aligned(int64_t count) {
  return std::unique_ptr<T[], AlignedDeleter>(new (std::align_val_t(64)) T[count]());
}

// The uint8 activations of a tile, one row per pixel: value = (byte - zero_point) * scale.
struct QuantizedTile {
  int64_t width;
  std::unique_ptr<uint8_t[], AlignedDeleter> bytes;
  float scale[kMaxTileSize] = {}, zero_point[kMaxTileSize] = {};

  explicit QuantizedTile(int64_t width) : width(width), bytes(allocate_aligned<uint8_t>(kMaxTileSize * width)) {}
};

#pragma GCC push_options
#pragma GCC target("avx2,fma,avx512f,avx512vnni")
namespace avx512 {
constexpr int kLanes = 16, kRegisterRows = 8, kRegisterVectors = 3, kConvolutionWidth = 8;
using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

inline Floats vector_max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline Floats vector_min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
inline Ints accumulate_dot(Ints sums, Ints bytes, Ints weights) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(bytes), "v"(weights));  // GCC copies the sums around the intrinsic.
  return sums;
}
inline void store_bytes(uint8_t* target, Ints values) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(target), _mm512_cvtepi32_epi8(__m512i(values)));
}
#include "int8_tile.h"
}  // namespace avx512
#pragma GCC pop_options

#pragma GCC push_options
#pragma GCC target("avx2,fma")
namespace avx2 {
constexpr int kLanes = 8, kRegisterRows = 4, kRegisterVectors = 2, kConvolutionWidth = 4;
using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

inline Floats vector_max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Floats vector_min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
inline Ints accumulate_dot(Ints sums, Ints bytes, Ints weights) {
  return sums + Ints(_mm256_madd_epi16(_mm256_maddubs_epi16(__m256i(bytes), __m256i(weights)), _mm256_set1_epi16(1)));
}
inline void store_bytes(uint8_t* target, Ints values) {
  const __m128i words =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(values)), _mm256_extracti128_si256(__m256i(values), 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(target), _mm_packus_epi16(words, words));
}
#include "int8_tile.h"
}  // namespace avx2
#pragma GCC pop_options

template <typename T>
const T* get_checked_data(const Tensor& tensor, ScalarType type, int64_t count) {
  STD_TORCH_CHECK(tensor.is_cpu() && tensor.is_contiguous() && tensor.scalar_type() == type && tensor.numel() == count,
                  "The int8 kernels require contiguous CPU tensors with the dtypes and sizes of the packed layer");
  return static_cast<const T*>(tensor.const_data_ptr());
}

void check_arguments(const Tensor& features, bool use_avx512) {
  STD_TORCH_CHECK(features.dim() == 4 && features.size(3) > 0 && 4 * features.size(3) % kChunkSize == 0,
                  "features must be [B, H, W, C], where C is a multiple of 96");
  STD_TORCH_CHECK(use_avx512 ? __builtin_cpu_supports("avx512vnni") : __builtin_cpu_supports("avx2"),
                  "The int8 kernels require a CPU with ", use_avx512 ? "AVX-512 VNNI" : "AVX2");
}

template <typename Params>
void run_in_parallel(void (*run)(const Params&, int64_t, int64_t), const Params& params, int64_t pixel_count) {
  torch::stable::parallel_for(0, (pixel_count + kMinTileSize - 1) / kMinTileSize, 1, [&](int64_t begin, int64_t end) {
    run(params, begin * kMinTileSize, std::min(end * kMinTileSize, pixel_count));
  });
}

Tensor int8_block(Tensor features, Tensor filters, Tensor fc1, Tensor fc1_parameters, Tensor fc2, Tensor fc2_parameters,
                  bool use_avx512) {
  check_arguments(features, use_avx512);
  const int64_t channels = features.size(3), chunk_count = 4 * channels / kChunkSize;
  const auto create_linear = [&](const Tensor& weights, const Tensor& parameters, int64_t outputs) {
    return QuantizedLinear{get_checked_data<int8_t>(weights, ScalarType::Char, 4 * channels * channels),
                           get_checked_data<float>(parameters, ScalarType::Float, chunk_count * 3 * outputs), outputs};
  };
  Tensor output = torch::stable::empty_like(features);
  const BlockParams block{
      get_checked_data<float>(features, ScalarType::Float, features.numel()),
      static_cast<float*>(output.mutable_data_ptr()),
      features.size(1),
      features.size(2),
      channels,
      chunk_count,
      get_checked_data<float>(filters, ScalarType::Float, (kKernelSize * kKernelSize + 2) * channels),
      create_linear(fc1, fc1_parameters, kChunkSize),
      create_linear(fc2, fc2_parameters, channels)};
  run_in_parallel(use_avx512 ? avx512::run_block : avx2::run_block, block, features.numel() / channels);
  return output;
}

Tensor int8_downsample(Tensor features, Tensor norm_weight, Tensor weights, Tensor parameters, bool use_avx512) {
  check_arguments(features, use_avx512);
  STD_TORCH_CHECK(features.size(1) % 2 == 0 && features.size(2) % 2 == 0, "features must have an even height and width");
  const int64_t channels = features.size(3), outputs = 2 * channels;
  const int64_t shape[] = {features.size(0), features.size(1) / 2, features.size(2) / 2, outputs};
  Tensor output = torch::stable::new_empty(features, shape);
  const DownsampleParams layer{get_checked_data<float>(features, ScalarType::Float, features.numel()),
                               static_cast<float*>(output.mutable_data_ptr()),
                               shape[2],
                               channels,
                               get_checked_data<float>(norm_weight, ScalarType::Float, channels),
                               {get_checked_data<int8_t>(weights, ScalarType::Char, 4 * channels * outputs),
                                get_checked_data<float>(parameters, ScalarType::Float, 3 * outputs), outputs}};
  run_in_parallel(use_avx512 ? avx512::run_downsample : avx2::run_downsample, layer, output.numel() / outputs);
  return output;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(rfcn3000, CPU, library) {
  library.impl("int8_block", TORCH_BOX(&int8_block));
  library.impl("int8_downsample", TORCH_BOX(&int8_downsample));
}

}  // namespace rfcn3000
#endif
