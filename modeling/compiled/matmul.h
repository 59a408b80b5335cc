// Multiplies a few rows by a matrix in its stored format. Each weight is widened to float32 in a register.

#include <algorithm>
#include <cstdint>
#include <cstring>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
constexpr int LANES = 16;
#else
constexpr int LANES = 8;
#endif
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

enum Kind { FLOAT32, BFLOAT16, FLOAT16, INT8, CODES };  // CODES are bitsandbytes' 4 bits.
constexpr int BLOCK = 64, SCALE_BLOCK = 256;            // Codes share a scale, and so do quantized scales.

struct Matrix {
    int64_t kind, rows, columns;
    const char* data;
    const float* scales;          // INT8: per row. CODES: per block, or per block of `scale_codes`.
    const float* table;           // What each code stands for.
    const uint8_t* scale_codes;   // With double quantization.
    const float* scale_table;
    double scale_offset;

    float block_scale(int64_t block) const {
        if (!scale_codes) return scales[block];
        return scale_table[scale_codes[block]] * scales[uint64_t(block) / SCALE_BLOCK] + float(scale_offset);
    }
};

template <Kind K> constexpr int BITS = K == FLOAT32 ? 32 : K == INT8 ? 8 : K == CODES ? 4 : 16;

template <typename To> inline To read(const void* place) {
    To value;
    memcpy(&value, place, sizeof value);
    return value;
}

#if defined(__AVX2__) && defined(__F16C__)  // On x86, GCC has `_Float16` only from version 12.
inline float from_half(uint16_t bits) { return _cvtsh_ss(bits); }
inline uint16_t to_half(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }
#else
inline float from_half(uint16_t bits) { return read<_Float16>(&bits); }
inline uint16_t to_half(_Float16 value) { return read<uint16_t>(&value); }
#endif

template <Kind K> inline float widen_one(const char* data, int64_t index) {
    if constexpr (K == FLOAT32) return read<float>(data + 4 * index);
    if constexpr (K == FLOAT16) return from_half(read<uint16_t>(data + 2 * index));
    if constexpr (K == INT8) return int8_t(data[index]);
    uint32_t bits = uint32_t(read<uint16_t>(data + 2 * index)) << 16;
    return read<float>(&bits);
}

template <Kind K> inline Floats widen(const char* data) {
    if constexpr (K == FLOAT32) return read<Floats>(data);
#if defined(__AVX512F__)
    if constexpr (K == BFLOAT16) return Floats(_mm512_slli_epi32(_mm512_cvtepu16_epi32(read<__m256i>(data)), 16));
    if constexpr (K == FLOAT16) return _mm512_cvtph_ps(read<__m256i>(data));
    if constexpr (K == INT8) return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(read<__m128i>(data)));
#elif defined(__AVX2__) && defined(__F16C__)
    if constexpr (K == BFLOAT16) return Floats(_mm256_slli_epi32(_mm256_cvtepu16_epi32(read<__m128i>(data)), 16));
    if constexpr (K == FLOAT16) return _mm256_cvtph_ps(read<__m128i>(data));
    if constexpr (K == INT8) return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(data)));
#endif
    Floats values;
    for (int lane = 0; lane < LANES; lane++) values[lane] = widen_one<K>(data, lane);
    return values;
}

inline float total(Floats values) {
    typedef float Four __attribute__((vector_size(16)));
#if defined(__AVX512F__)
    return _mm512_reduce_add_ps(values);
#endif
    Four half = read<Four>(&values) + read<Four>(reinterpret_cast<char*>(&values) + 16);
    return (half[0] + half[2]) + (half[1] + half[3]);
}

// A block's codes are eight words of eight. Each step takes one code from each word, or two with 16 lanes.
inline Floats decode(const char* block, int step, const float* table) {
#if defined(__AVX512F__)
    Ints words = Ints(_mm512_broadcast_i64x4(read<__m256i>(block)));
    Ints shifts = Ints{0, 0, 0, 0, 0, 0, 0, 0, 4, 4, 4, 4, 4, 4, 4, 4} + 8 * step;
    return _mm512_permutexvar_ps(__m512i(words >> shifts), read<Floats>(table));
#else
    Ints words = read<Ints>(block), codes = words >> 4 * step;
#if defined(__AVX2__)
    Floats low = _mm256_permutevar8x32_ps(read<Floats>(table), __m256i(codes));
    Floats high = _mm256_permutevar8x32_ps(read<Floats>(table + 8), __m256i(codes));
    return _mm256_blendv_ps(low, high, Floats(words << (28 - 4 * step)));
#endif
    Floats values;
    for (int lane = 0; lane < LANES; lane++) values[lane] = table[codes[lane] & 15];
    return values;
#endif
}

// `inputs` in the order in which `decode` gives the weights. A byte has its first weight in its upper half.
inline void in_order_of_codes(const float* inputs, int64_t size, float* ordered) {
    for (int64_t start = 0; start < size; start += BLOCK)
        for (int code = 0; code < 8; code++)
            for (int word = 0; word < 8; word++) ordered[start + 8 * code + word] = inputs[start + 8 * word + (code ^ 1)];
}

// OUTPUTS rows of the matrix from `first` on, times INPUTS rows.
template <Kind K, int OUTPUTS, int INPUTS>
inline void multiply_tile(const Matrix& matrix, int64_t first, const float* inputs, float* outputs, int64_t stride) {
    const int64_t width = matrix.columns, bytes = width * BITS<K> / 8;
    const char* data = matrix.data + first * bytes;
    // The processor's own prefetching stops at each page, and a tile is only a few pages.
    const char* ahead = data + std::max<int64_t>(OUTPUTS * bytes, 4096);
    Floats sums[OUTPUTS][INPUTS] = {};
    int64_t column = 0;
    if constexpr (K == CODES) {
        for (; column < width; column += BLOCK) {
#pragma GCC unroll 4
            for (int output = 0; output < OUTPUTS; output++) {
                if (output % 2 == 0) __builtin_prefetch(ahead + column / 2 * OUTPUTS + 32 * output);
                Floats part[INPUTS] = {};
#pragma GCC unroll 8
                for (int step = 0; step < BLOCK / LANES; step++) {
                    Floats weights = decode(data + output * bytes + column / 2, step, matrix.table);
#pragma GCC unroll 4
                    for (int row = 0; row < INPUTS; row++)
                        part[row] += weights * read<Floats>(inputs + row * width + column + step * LANES);
                }
                float scale = matrix.block_scale(uint64_t((first + output) * width + column) / BLOCK);
#pragma GCC unroll 4
                for (int row = 0; row < INPUTS; row++) sums[output][row] += scale * part[row];
            }
        }
    } else {
        constexpr int STEP = LANES * BITS<K> / 8;
        for (int64_t offset = 0; column + LANES <= width; column += LANES, offset += STEP) {
#pragma GCC unroll 4
            for (int output = 0; output < OUTPUTS; output++) {
                if (output * STEP % 64 == 0) __builtin_prefetch(ahead + offset * OUTPUTS + output * STEP);
                Floats weights = widen<K>(data + output * bytes + offset);
#pragma GCC unroll 4
                for (int row = 0; row < INPUTS; row++)
                    sums[output][row] += weights * read<Floats>(inputs + row * width + column);
            }
        }
    }
#pragma GCC unroll 4
    for (int output = 0; output < OUTPUTS; output++)
#pragma GCC unroll 4
        for (int row = 0; row < INPUTS; row++) {
            float sum = total(sums[output][row]);
            if constexpr (K != CODES)
                for (int64_t rest = column; rest < width; rest++)
                    sum += widen_one<K>(data + output * bytes, rest) * inputs[row * width + rest];
            outputs[row * stride + first + output] = K == INT8 ? sum * matrix.scales[first + output] : sum;
        }
}

template <Kind K, int OUTPUTS>
inline void multiply_rows(const Matrix& matrix, int64_t first, const float* inputs, int64_t count, float* outputs, int64_t stride) {
    constexpr int MOST = LANES / 4;  // The sums must fit in the registers.
    int64_t row = 0;
    for (; row + MOST <= count; row += MOST)
        multiply_tile<K, OUTPUTS, MOST>(matrix, first, inputs + row * matrix.columns, outputs + row * stride, stride);
    if (MOST > 3 && count - row == 3)
        return multiply_tile<K, OUTPUTS, 3>(matrix, first, inputs + row * matrix.columns, outputs + row * stride, stride);
    for (; row < count; row++)
        multiply_tile<K, OUTPUTS, 1>(matrix, first, inputs + row * matrix.columns, outputs + row * stride, stride);
}

struct Range {
    int64_t start, end;
};

// The outputs in `range` for `count` rows of inputs. A row of `outputs` is `stride` long.
template <Kind K>
void multiply(const Matrix& original, Range range, const float* inputs, int64_t count, float* outputs, int64_t stride) {
    const Matrix matrix = original;  // With a local copy, the compiler knows that no store changes it.
    int64_t first = range.start;
    for (; first + 4 <= range.end; first += 4) multiply_rows<K, 4>(matrix, first, inputs, count, outputs, stride);
    for (; first < range.end; first++) multiply_rows<K, 1>(matrix, first, inputs, count, outputs, stride);
}

// For a matrix whose blocks of codes reach across its rows. No released model has one.
inline void multiply_slowly(const Matrix& matrix, Range range, const float* inputs, int64_t count, float* outputs) {
    for (int64_t row = 0; row < count; row++)
        for (int64_t output = range.start; output < range.end; output++) {
            float sum = 0;
            for (int64_t column = 0, index = output * matrix.columns; column < matrix.columns; column++, index++) {
                float weight = matrix.table[uint8_t(matrix.data[index / 2]) >> (index % 2 ? 0 : 4) & 15];
                sum += weight * matrix.block_scale(index / BLOCK) * inputs[row * matrix.columns + column];
            }
            outputs[row * matrix.rows + output] = sum;
        }
}
