// A ConvNeXt block or downsampling layer on a tile of pixels, which stays in cache from the input to the output.
// int8_block.cpp includes this once for each instruction set, after defining Floats, Ints, kLanes, vector_max,
// vector_min, accumulate_dot, store_bytes, kRegisterRows and kRegisterVectors (the accumulators that fit in registers),
// and kConvolutionWidth (the pixels convolved at once).

inline Floats load(const float* source) {
  Floats values;
  std::memcpy(&values, source, sizeof values);
  return values;
}

inline void store(float* target, Floats values) { std::memcpy(target, &values, sizeof values); }

struct Add {
  Floats operator()(Floats a, Floats b) const { return a + b; }
};
struct Max {
  Floats operator()(Floats a, Floats b) const { return vector_max(a, b); }
};

template <typename Combine>
float reduce_lanes(Floats values, Combine combine) {
  Ints lane;
  for (int i = 0; i < kLanes; ++i) lane[i] = i;
  UNROLLED for (int lane_offset = kLanes / 2; lane_offset; lane_offset /= 2)
    values = combine(values, __builtin_shuffle(values, lane ^ lane_offset));
  return values[0];
}

// Approximates x * Phi(x) within 0.0006, with Phi(-t) as the fourth power of a cubic polynomial.
inline Floats compute_gelu(Floats x) {
  const Floats t = vector_min(vector_max(x, -x), Floats{} + 4);
  Floats tail = ((0.01170954f * t - 0.04991777f) * t - 0.17442736f) * t + 0.84343894f;
  tail *= tail;
  return vector_max(x, Floats{}) - t * tail * tail;
}

// The depthwise convolution at kConvolutionWidth consecutive pixels of one row, starting at pixel `first`.
inline void convolve_pixels(const BlockParams& block, int64_t first, const float* zeros, float* output) {
  const int64_t channels = block.channels, column = first % block.width, row = first / block.width % block.height;
  const float* pixels[kKernelSize][kConvolutionWidth + kKernelSize - 1];
  for (int i = 0; i < kKernelSize; ++i) {
    for (int j = 0; j < kConvolutionWidth + kKernelSize - 1; ++j) {
      const int64_t dy = i - kKernelSize / 2, dx = j - kKernelSize / 2;
      const bool is_inside =
          uint64_t(row + dy) < uint64_t(block.height) && uint64_t(column + dx) < uint64_t(block.width);
      pixels[i][j] = is_inside ? block.input + (first + dy * block.width + dx) * channels : zeros;
    }
  }
  for (int64_t c = 0; c < channels; c += kLanes) {
    Floats sums[kConvolutionWidth], taps[kKernelSize];
    UNROLLED for (Floats& sum : sums)
      sum = load(block.convolution_bias() + c);
    for (int i = 0; i < kKernelSize; ++i) {
      UNROLLED for (int j = 0; j < kKernelSize; ++j)
        taps[j] = load(block.filters + (i * kKernelSize + j) * channels + c);
      UNROLLED for (int j = 0; j < kConvolutionWidth + kKernelSize - 1; ++j) {
        const Floats values = load(pixels[i][j] + c);
        UNROLLED for (int k = 0; k < kConvolutionWidth; ++k) {
          if (j >= k && j - k < kKernelSize) sums[k] += values * taps[j - k];
        }
      }
    }
    UNROLLED for (int k = 0; k < kConvolutionWidth; ++k)
      store(output + k * channels + c, sums[k]);
  }
}

// A layer norm, without its bias.
inline void normalize_pixel(const float* pixel, const float* weight, int64_t channels, float* output) {
  Floats sum{}, sum_of_squares{};
  for (int64_t c = 0; c < channels; c += kLanes) sum += load(pixel + c);
  const float mean = reduce_lanes(sum, Add()) / channels;
  for (int64_t c = 0; c < channels; c += kLanes) sum_of_squares += (load(pixel + c) - mean) * (load(pixel + c) - mean);
  const float scale = 1 / __builtin_sqrtf(reduce_lanes(sum_of_squares, Add()) / channels + kEpsilon);
  for (int64_t c = 0; c < channels; c += kLanes) store(output + c, (load(pixel + c) - mean) * scale * load(weight + c));
}

// Asymmetric quantization with one scale and zero point per row, so that 0 is exactly representable.
inline void quantize_rows(const float* values, int row_count, QuantizedTile& quantized, int first_row = 0) {
  const int64_t width = quantized.width;
  for (int row = 0; row < row_count; ++row) {
    Floats max_values{}, min_values{};
    for (const float *source = values + row * width, *end = source + width; source < end; source += 2 * kLanes) {
      max_values = vector_max(max_values, vector_max(load(source), load(source + kLanes)));
      min_values = vector_min(min_values, vector_min(load(source), load(source + kLanes)));
    }
    const float negative_range = reduce_lanes(-min_values, Max());
    const float scale = (negative_range + reduce_lanes(max_values, Max())) / 254 + 1e-20f;
    quantized.scale[first_row + row] = scale;
    quantized.zero_point[first_row + row] = float(int(negative_range / scale + 0.5f));
  }
  for (int row = 0; row < row_count; ++row) {
    const int index = first_row + row;
    const float inverse_scale = 1 / quantized.scale[index], offset = quantized.zero_point[index] + 0.5f;
    uint8_t* target = quantized.bytes.get() + index * width;
    for (int64_t c = 0; c < width; c += kLanes) {
      store_bytes(target + c, __builtin_convertvector(load(values + row * width + c) * inverse_scale + offset, Ints));
    }
  }
}

// Calls emit(row, column, values) for each output of a linear layer, and for padding rows up to a multiple of
// kRegisterRows.
template <typename Emit>
__attribute__((noinline)) void multiply_quantized(const QuantizedTile& quantized, int row_count,
                                                  const QuantizedLinear layer, const Emit emit) {
  const int64_t input_count = quantized.width;
  for (int64_t first = 0; first < layer.outputs; first += kRegisterVectors * kLanes) {
    const int8_t* panels[kRegisterVectors];
    UNROLLED for (int v = 0; v < kRegisterVectors; ++v) {
      const int64_t column = first + v * kLanes;
      panels[v] = layer.weights + column / kPanelWidth * kPanelWidth * input_count + column % kPanelWidth * 4;
    }
    for (int first_row = 0; first_row < row_count; first_row += kRegisterRows) {
      const uint8_t* bytes = quantized.bytes.get() + first_row * input_count;
      Ints sums[kRegisterRows][kRegisterVectors] = {};
      for (int64_t k = 0; k < input_count; k += 4) {
        Ints weights[kRegisterVectors];
        UNROLLED for (int v = 0; v < kRegisterVectors; ++v)
          std::memcpy(&weights[v], panels[v] + k * kPanelWidth, sizeof(Ints));
        __builtin_prefetch(layer.weights + (first + kRegisterVectors * kLanes) * input_count +
                               first_row / kRegisterRows * input_count * 4 + k * 4,
                           0, 2);
        UNROLLED for (int r = 0; r < kRegisterRows; ++r) {
          int32_t int8x4;
          std::memcpy(&int8x4, bytes + r * input_count + k, 4);
          UNROLLED for (int v = 0; v < kRegisterVectors; ++v)
            sums[r][v] = accumulate_dot(sums[r][v], Ints{} + int8x4, weights[v]);
        }
      }
      UNROLLED for (int v = 0; v < kRegisterVectors; ++v) {
        const int64_t column = first + v * kLanes;
        const Floats scale = load(layer.scales() + column), weight_sum = load(layer.weight_sums() + column);
        const Floats bias = load(layer.biases() + column);
        UNROLLED for (int r = 0; r < kRegisterRows; ++r) {
          const Floats product =
              __builtin_convertvector(sums[r][v], Floats) * scale - quantized.zero_point[first_row + r] * weight_sum;
          emit(first_row + r, column, product * quantized.scale[first_row + r] + bias);
        }
      }
    }
  }
}

struct StoreActivation {
  float* hidden;
  void operator()(int row, int64_t column, Floats values) const {
    store(hidden + row * kChunkSize + column, compute_gelu(values));
  }
};

struct AddResidual {
  const float* residual;
  float* output;
  int64_t channels;
  int row_count;
  void operator()(int row, int64_t column, Floats values) const {
    if (row < row_count) store(output + row * channels + column, load(residual + row * channels + column) + values);
  }
};

struct StoreOutput {
  float* output;
  int64_t channels;
  int row_count;
  void operator()(int row, int64_t column, Floats values) const {
    if (row < row_count) store(output + row * channels + column, values);
  }
};

// Computes the output pixels [begin, end), indexed in row-major order over the whole batch.
void run_downsample(const DownsampleParams& layer, int64_t begin, int64_t end) {
  const int64_t channels = layer.channels, outputs = layer.linear.outputs, tile_size = compute_tile_size(end - begin);
  const auto patch = allocate_aligned<float>(4 * channels);
  QuantizedTile patches(4 * channels);
  for (int64_t first = begin; first < end; first += tile_size) {
    const int row_count = int(std::min(tile_size, end - first));
    for (int row = 0; row < row_count; ++row) {
      const int64_t y = (first + row) / layer.output_width, x = (first + row) % layer.output_width;
      for (int i = 0; i < 4; ++i) {
        const float* pixel = layer.input + ((2 * y + i / 2) * 2 * layer.output_width + 2 * x + i % 2) * channels;
        normalize_pixel(pixel, layer.norm_weight, channels, patch.get() + i * channels);
      }
      quantize_rows(patch.get(), 1, patches, row);
    }
    multiply_quantized(patches, row_count, layer.linear, StoreOutput{layer.output + first * outputs, outputs, row_count});
  }
}

// Processes the pixels [begin, end), indexed in row-major order over the whole batch.
void run_block(const BlockParams& block, int64_t begin, int64_t end) {
  const int64_t channels = block.channels;
  const auto zeros = allocate_aligned<float>(channels);
  const auto buffer = allocate_aligned<float>((kMaxTileSize + kConvolutionWidth) * std::max(channels, kChunkSize));
  QuantizedTile normalized(channels), hidden(kChunkSize);
  const int64_t tile_size = compute_tile_size(end - begin);
  for (int64_t first = begin; first < end; first += tile_size) {
    const int row_count = int(std::min(tile_size, end - first));
    for (int64_t row = 0; row < row_count;
         row += std::min<int64_t>(kConvolutionWidth, block.width - (first + row) % block.width)) {
      convolve_pixels(block, first + row, zeros.get(), buffer.get() + row * channels);
    }
    for (float *pixel = buffer.get(), *last = pixel + row_count * channels; pixel < last; pixel += channels) {
      normalize_pixel(pixel, block.norm_weight(), channels, pixel);
    }
    quantize_rows(buffer.get(), row_count, normalized);
    float* output = block.output + first * channels;
    for (int64_t chunk = 0; chunk < block.chunk_count; ++chunk) {
      multiply_quantized(normalized, row_count, block.fc1.get_chunk(chunk, channels), StoreActivation{buffer.get()});
      quantize_rows(buffer.get(), row_count, hidden);
      const float* residual = chunk ? output : block.input + first * channels;
      multiply_quantized(hidden, row_count, block.fc2.get_chunk(chunk, kChunkSize),
                         AddResidual{residual, output, channels, row_count});
    }
  }
}
