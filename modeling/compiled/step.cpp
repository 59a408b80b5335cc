// One decoding step of a Llama-like decoder on a CPU, in float32. `weights.py` fills these structures and checks every shape.

#include <omp.h>

#include <cmath>
#include <vector>

#include "matmul.h"

struct Linear {
    Matrix weight;
    const float* bias;
    Matrix lora_a, lora_b;  // With no rows if there is no adapter.
    double lora_scaling;
};

struct Norm {
    const float* weight;  // Null if the layer has no such norm.
    double epsilon;
};

struct Layer {
    Linear q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj;
    Norm input_layernorm, post_attention_layernorm, q_norm, k_norm;
    double scaling, residual_multiplier;
};

struct Decoder {
    const Layer* layers;
    int64_t depth, head_size;
    Norm norm;
    Linear head;
};

struct Step {
    int64_t batch, length;  // The length counts the new token.
    float* hidden;
    const float *cosines, *sines;
    const int64_t* mask;  // (batch, length), or null.
    char* cache;          // (layers, keys and values, batch, heads, capacity, head size)
    int64_t cache_kind, capacity;
    float* logits;
    int64_t threads;
};

namespace {

constexpr int64_t CHUNK = 128;  // Cached tokens that one thread attends to at a time.
using Buffer = std::vector<float>;

float* sized(Buffer& buffer, int64_t size) {
    if (int64_t(buffer.size()) < size + LANES) buffer.resize(size + LANES);
    return buffer.data() + -reinterpret_cast<uintptr_t>(buffer.data()) / 4 % LANES;  // No vector spans two cache lines.
}

// This thread's part of `count` outputs, in whole cache lines.
Range share(int64_t count) {
    int64_t size = (count + 16 * omp_get_num_threads() - 1) / (16 * omp_get_num_threads()) * 16;
    return {std::min(count, size * omp_get_thread_num()), std::min(count, size * (omp_get_thread_num() + 1))};
}

// e^x = 2^n e^r with |r| <= ln(2) / 2, where six terms of the series reach float32's precision.
Floats exponential(Floats x) {
    Floats limited = x < -87.f ? -87.f : x > 88.f ? 88.f : x;
    Floats whole = limited * 1.44269504f + 12582912.f - 12582912.f;  // Adding 1.5 * 2^23 rounds.
    Floats rest = limited - whole * 0.693359375f + whole * 2.12194440e-4f, series = rest / 5040 + 1.f / 720;
    for (float coefficient : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * rest + coefficient;
    return x < -87.f ? 0.f : series * Floats((__builtin_convertvector(whole, Ints) + 127) << 23);
}

void normalize(const Norm& norm, const float* inputs, int64_t count, int64_t width, float* outputs) {
    for (int64_t row = 0; row < count; row++, inputs += width, outputs += width) {
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (int64_t index = 0; index < width; index++) squares += inputs[index] * inputs[index];
        float factor = 1 / std::sqrt(squares / width + float(norm.epsilon));
        for (int64_t index = 0; index < width; index++) outputs[index] = inputs[index] * factor * norm.weight[index];
    }
}

void multiply_any(const Matrix& matrix, Range range, const float* inputs, int64_t count, float* outputs) {
    static thread_local Buffer ordered;
    if (matrix.kind == CODES) {
        if (matrix.columns % BLOCK) return multiply_slowly(matrix, range, inputs, count, outputs);
        float* place = sized(ordered, count * matrix.columns);
        in_order_of_codes(inputs, count * matrix.columns, place);
        inputs = place;
    }
    constexpr decltype(&multiply<FLOAT32>) kernels[] = {multiply<FLOAT32>, multiply<BFLOAT16>, multiply<FLOAT16>, multiply<INT8>, multiply<CODES>};
    kernels[matrix.kind](matrix, range, inputs, count, outputs, matrix.rows);
}

// This thread's share of the layer's outputs.
void apply(const Linear& layer, const float* inputs, int64_t count, float* outputs) {
    static thread_local Buffer narrow, wide;
    const int64_t width = layer.weight.rows, rank = layer.lora_a.rows;
    const Range range = share(width);
    multiply_any(layer.weight, range, inputs, count, outputs);
    float *low = sized(narrow, count * rank), *update = sized(wide, rank ? count * width : 0);
    if (rank) {
        multiply_any(layer.lora_a, {0, rank}, inputs, count, low);
        multiply_any(layer.lora_b, range, low, count, update);
    }
    for (int64_t row = 0; row < count; row++, outputs += width) {
        if (layer.bias)
            for (int64_t index = range.start; index < range.end; index++) outputs[index] += layer.bias[index];
        if (rank)
            for (int64_t index = range.start; index < range.end; index++)
                outputs[index] += float(layer.lora_scaling) * update[row * width + index];
    }
}

void rotate(float* head, int64_t size, const Norm& norm, const float* cosines, const float* sines) {
    if (norm.weight) normalize(norm, head, 1, size, head);
    for (int64_t index = 0, other = size / 2; other < size; index++, other++) {
        float first = head[index], second = head[other];
        head[index] = first * cosines[index] - second * sines[index];
        head[other] = second * cosines[other] + first * sines[other];
    }
}

template <Kind K> void store(const float* values, int64_t size, char* place) {
    for (int64_t index = 0; index < size; index++) {
        uint32_t bits = read<uint32_t>(values + index);
        if constexpr (K == FLOAT32) reinterpret_cast<float*>(place)[index] = values[index];
        if constexpr (K == FLOAT16) reinterpret_cast<uint16_t*>(place)[index] = to_half(values[index]);
        if constexpr (K == BFLOAT16) reinterpret_cast<uint16_t*>(place)[index] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
}

// VECTORS vectors of the sum of `count` rows of values, each times its weight.
template <Kind K, int VECTORS>
void weigh(const float* weights, const char* values, int64_t count, int64_t size, float* sum) {
    Floats sums[VECTORS] = {};
    for (int64_t token = 0; token < count; token++, values += size * BITS<K> / 8) {
        if (weights[token] == 0) continue;  // Padding may hold anything.
#pragma GCC unroll 4
        for (int part = 0; part < VECTORS; part++) sums[part] += weights[token] * widen<K>(values + part * LANES * BITS<K> / 8);
    }
    memcpy(sum, sums, sizeof sums);
}

// One query on a chunk of tokens. `result` gets the weighted values, the largest score and the sum of the weights.
template <Kind K>
void attend(float* scores, float scaling, const int64_t* mask, const char* values, int64_t count, int64_t size, float* result) {
    float largest = -1e30f;
    for (int64_t token = 0; token < count; token++) scores[token] = !mask || mask[token] ? scores[token] * scaling : -INFINITY;
    std::fill(scores + count, scores + CHUNK, -INFINITY);
#pragma omp simd reduction(max : largest)
    for (int64_t token = 0; token < CHUNK; token++) largest = scores[token] > largest ? scores[token] : largest;
    Floats sums = {};
    for (int64_t token = 0; token < CHUNK; token += LANES) {
        Floats weights = exponential(read<Floats>(scores + token) - largest);
        memcpy(scores + token, &weights, sizeof weights);
        sums += weights;
    }
    int64_t done = 0;
    for (; done + 4 * LANES <= size; done += 4 * LANES) weigh<K, 4>(scores, values + done * BITS<K> / 8, count, size, result + done);
    for (; done < size; done++) {
        result[done] = 0;
        for (int64_t token = 0; token < count; token++)
            if (scores[token] != 0) result[done] += scores[token] * widen_one<K>(values, token * size + done);
    }
    result[size] = largest, result[size + 1] = total(sums);
}

// A head's output from the results of `attend` on each chunk.
void combine(const float* results, int64_t chunks, int64_t size, float* output) {
    float largest = -INFINITY, sum = 0;
    for (int64_t chunk = 0; chunk < chunks; chunk++) largest = std::max(largest, results[chunk * (size + 2) + size]);
    std::fill(output, output + size, 0.f);
    for (int64_t chunk = 0; chunk < chunks; chunk++, results += size + 2) {
        float factor = std::exp(results[size] - largest);
        sum += factor * results[size + 1];
        for (int64_t index = 0; index < size; index++) output[index] += factor * results[index];
    }
    for (int64_t index = 0; index < size; index++) output[index] /= sum;
}

int64_t widest_mlp(const Decoder& decoder) {
    int64_t widest = 0;
    for (int64_t number = 0; number < decoder.depth; number++) widest = std::max(widest, decoder.layers[number].gate_proj.weight.rows);
    return widest;
}

// All threads run `run` on one of these. They share its buffers, and wait for each other between the stages.
template <Kind K> struct Pass {
    const Decoder& decoder;
    const Step& step;
    const int64_t batch = step.batch, size = decoder.head_size, width = decoder.layers->q_proj.weight.columns;
    const int64_t heads = decoder.layers->q_proj.weight.rows / size, key_heads = decoder.layers->k_proj.weight.rows / size;
    const int64_t group = heads / key_heads, chunks = (step.length + CHUNK - 1) / CHUNK;
    const int64_t widest = widest_mlp(decoder);
    Buffer buffers[7];
    float *queries = sized(buffers[0], batch * heads * size), *keys = sized(buffers[1], batch * key_heads * size);
    float *values = sized(buffers[2], batch * key_heads * size), *update = sized(buffers[3], batch * width);
    float *gates = sized(buffers[4], batch * widest), *ups = sized(buffers[5], batch * widest);
    float* results = sized(buffers[6], batch * heads * chunks * (size + 2));

    // `head` counts the key heads of all sequences.
    char* cached(int64_t layer, bool is_value, int64_t head, int64_t token) const {
        return step.cache + (((2 * layer + is_value) * batch * key_heads + head) * step.capacity + token) * size * BITS<K> / 8;
    }

    void add_to_hidden(const Layer& layer, const Linear& projection, const float* inputs) {
        apply(projection, inputs, batch, update);
        const Range range = share(width);
        for (int64_t row = 0; row < batch; row++)
            for (int64_t index = row * width + range.start; index < row * width + range.end; index++)
                step.hidden[index] += float(layer.residual_multiplier) * update[index];
#pragma omp barrier
    }

    void attention(int64_t number, float* normalized, float* scores) {
        const Layer& layer = decoder.layers[number];
        normalize(layer.input_layernorm, step.hidden, batch, width, normalized);
        apply(layer.q_proj, normalized, batch, queries), apply(layer.k_proj, normalized, batch, keys), apply(layer.v_proj, normalized, batch, values);
#pragma omp barrier
#pragma omp for
        for (int64_t head = 0; head < batch * key_heads; head++) {
            const float *cosines = step.cosines + head / key_heads * size, *sines = step.sines + head / key_heads * size;
            for (int64_t query = head * group; query < (head + 1) * group; query++)
                rotate(queries + query * size, size, layer.q_norm, cosines, sines);
            rotate(keys + head * size, size, layer.k_norm, cosines, sines);
            store<K>(keys + head * size, size, cached(number, false, head, step.length - 1));
            store<K>(values + head * size, size, cached(number, true, head, step.length - 1));
        }
#pragma omp for
        for (int64_t task = 0; task < batch * key_heads * chunks; task++) {
            const int64_t head = task / chunks, chunk = task % chunks, start = chunk * CHUNK;
            const int64_t count = std::min(CHUNK, step.length - start);
            const int64_t* mask = step.mask ? step.mask + head / key_heads * step.length + start : nullptr;
            const Matrix seen = {K, count, size, cached(number, false, head, start)};
            multiply<K>(seen, {0, count}, queries + head * group * size, group, scores, CHUNK);
            for (int64_t query = 0; query < group; query++) {
                float* result = results + ((head * group + query) * chunks + chunk) * (size + 2);
                attend<K>(scores + query * CHUNK, layer.scaling, mask, cached(number, true, head, start), count, size, result);
            }
        }
#pragma omp for
        for (int64_t head = 0; head < batch * heads; head++)
            combine(results + head * chunks * (size + 2), chunks, size, queries + head * size);
        add_to_hidden(layer, layer.o_proj, queries);
    }

    void mlp(const Layer& layer, float* normalized) {
        normalize(layer.post_attention_layernorm, step.hidden, batch, width, normalized);
        apply(layer.gate_proj, normalized, batch, gates), apply(layer.up_proj, normalized, batch, ups);
        const int64_t inner = layer.gate_proj.weight.rows;
        const Range range = share(inner);
        for (int64_t row = 0; row < batch; row++) {
            int64_t index = row * inner + range.start, end = row * inner + range.end;
            for (; index + LANES <= end; index += LANES) {
                Floats gate = read<Floats>(gates + index), product = gate / (1 + exponential(-gate)) * read<Floats>(ups + index);
                memcpy(gates + index, &product, sizeof product);
            }
            for (; index < end; index++) gates[index] *= ups[index] / (1 + std::exp(-gates[index]));
        }
#pragma omp barrier
        add_to_hidden(layer, layer.down_proj, gates);
    }

    void run() {
        Buffer private_buffers[2];
        float *normalized = sized(private_buffers[0], batch * width), *scores = sized(private_buffers[1], group * CHUNK);
        for (int64_t number = 0; number < decoder.depth; number++) attention(number, normalized, scores), mlp(decoder.layers[number], normalized);
        normalize(decoder.norm, step.hidden, batch, width, normalized);
        apply(decoder.head, normalized, batch, step.logits);
    }
};

template <Kind K> void run_in_parallel(const Decoder& decoder, const Step& step) {
    Pass<K> pass{decoder, step};
#pragma omp parallel num_threads(step.threads)
    pass.run();
}

}  // namespace

extern "C" void decode_step(const Decoder* decoder, const Step* step) {
    constexpr decltype(&run_in_parallel<FLOAT32>) passes[] = {run_in_parallel<FLOAT32>, run_in_parallel<BFLOAT16>, run_in_parallel<FLOAT16>};
    passes[step->cache_kind](*decoder, *step);
}
