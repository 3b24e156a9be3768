// Each routine, on each instruction set that runs here, against plain double-precision loops on odd shapes.
// Buffers have their exact size, so AddressSanitizer sees a step past an end; results and scratch memory
// start as NaN, so a value that is never written, or read before it is, shows too.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <set>
#include <string>

#include "block_types.h"
#include "error.h"
#include "tuned/dispatch.h"
#include "tuned/packing.h"

using namespace engine;
using namespace engine::tuned;

namespace {

using Floats = std::vector<float>;

std::mt19937 dice;
const AlignedBytes scratch_memory = allocate_aligned(kScratchBytes);

int64_t between(int64_t low, int64_t high) { return low + int64_t(dice() % uint64_t(high - low + 1)); }
int64_t one_of(const std::vector<int64_t>& values) { return values[dice() % values.size()]; }

void* dirty_scratch() { return std::memset(scratch_memory.get(), 0xff, kScratchBytes); }

Floats noise(int64_t count, float scale = 1, float mean = 0) {
    Floats out(count);
    for (float& x : out) x = mean + scale * (float(dice()) * 0x1p-31f - 1);
    return out;
}

// Rows with a gap between them, which is NaN.
struct Matrix {
    Matrix(int64_t rows, int64_t width, float scale = 1)
        : stride(width + between(0, 3)), values(noise((rows - 1) * stride + width, scale)) {
        for (int64_t r = 0; r + 1 < rows; ++r)
            std::fill(&values[r * stride + width], &values[(r + 1) * stride], NAN);
    }
    double at(int64_t row, int64_t column) const { return values[row * stride + column]; }
    Rows rows(int64_t first = 0) const { return {&values[first * stride], stride}; }

    int64_t stride;
    Floats values;
};

// Holds `actual` within `ulps` float32 steps at the size `magnitude`.
void expect(const std::string& what, float actual, double expected, double magnitude, double ulps) {
    if (!(std::abs(actual - expected) <= ulps * FLT_EPSILON * magnitude))
        fail(what, ": ", actual, " is ", std::abs(actual - expected) / FLT_EPSILON / magnitude, " ulp from ",
             expected);
}

double activated(Activation function, double x) {
    if (function == Activation::gelu) return x * std::erfc(-x / std::sqrt(2.0)) / 2;
    return function == Activation::relu ? std::max(x, 0.0) : x;
}

const std::vector<int64_t> kEnds{0x00, 0x80, 0xff};  // bytes whose codes are at an end of their range

// Random weights as a GGUF stores them, and the values that those bytes stand for.
struct Weights {
    // If `extreme`, every code is at one end, where a sum might overflow.
    Weights(const BlockType& type, int64_t count, bool extreme = between(0, 9) == 0)
        : bytes(count / type.values * type.bytes) {
        const int lowest_f16 = int(one_of({0, 12}));  // 0 takes in subnormals
        const int64_t end = one_of(kEnds);
        const auto half = [](int fraction_bits, int bias, int lowest) {
            return uint16_t(between(0, 1) << 15 | between(lowest, bias) << fraction_bits |
                            between(0, (1 << fraction_bits) - 1));
        };
        for (char* block = bytes.data(); block != bytes.data() + bytes.size(); block += type.bytes) {
            const auto put = [&](int at, auto value) { std::memcpy(block + at, &value, sizeof value); };
            for (int i = 0; i < type.bytes; ++i) block[i] = char(dice());
            if (extreme) std::fill(block + type.codes.first, block + type.codes.second, end);
            if (type.storage == Storage::f32) put(0, noise(1)[0]);
            if (type.storage == Storage::bf16) put(0, half(7, 127, 120));
            for (int at : type.halves) put(at, half(10, 15, lowest_f16));
            for (int i = 0; i < type.values; ++i) values.push_back(type.weight(Block{block}, i));

            std::vector<char> other(block, block + type.bytes);
            largest.resize(values.size());
            double* most = &largest[values.size() - type.values];
            for (int64_t each : kEnds) {
                std::fill(other.begin() + type.codes.first, other.begin() + type.codes.second, each);
                for (int i = 0; i < type.values; ++i)
                    most[i] = std::max(most[i], std::abs(type.weight(Block{other.data()}, i)));
            }
        }
    }

    std::vector<char> bytes;
    std::vector<double> values, largest;  // `largest` is the most that any code could make of each
};

// Rounds a row of x as the routines declare that they do.
void round_as_declared(const Routines& routines, const BlockType& type, std::vector<double>& x) {
    if (type.storage == Storage::bf16 && routines.rounds_bf16)
        for (double& value : x) {
            int exponent;
            const double fraction = std::frexp(value, &exponent);
            value = std::ldexp(std::nearbyint(fraction * 256), exponent - 8);
        }
    if (const float range = 127; routines.whole == Whole::bytes && type.group > 0)
        for (auto group = x.begin(); group != x.end(); group += type.group) {
            float largest = 0;
            std::for_each(group, group + type.group,
                          [&](double v) { largest = std::max(largest, float(std::abs(v))); });
            if (largest > 0)
                std::for_each(group, group + type.group, [&](double& v) {
                    v = std::nearbyint(float(v) * (range / largest)) * double(largest / range);
                });
        }
}

// The standard deviation of what `Whole::shorts` adds to a dot product. The step of x is its length over
// 2^15, and that of the weights is their largest length over 2^16; a weight is rounded three times. Equal
// values round alike, so the errors of a group may also add up.
double spread_of_shorts(const Routines& routines, const BlockType& type, const std::vector<double>& x,
                        const Weights& weights, int64_t column) {
    if (routines.whole != Whole::shorts || type.group == 0) return 0;
    const double *w = &weights.values[column * x.size()], *largest = &weights.largest[column * x.size()];
    double x_length = 0, x_groups = 0, w_length = 0, w_groups = 0, w_largest = 0;  // all squared
    for (size_t first = 0; first < x.size(); first += type.group) {
        double x_sum = 0, w_sum = 0;
        for (size_t k = first; k < first + type.group; ++k) {
            x_sum += x[k], w_sum += w[k];
            x_length += x[k] * x[k], w_length += w[k] * w[k], w_largest += largest[k] * largest[k];
        }
        x_groups += x_sum * x_sum, w_groups += w_sum * w_sum;
    }
    const double from_x = x_length / 0x1p30 * (w_length + w_groups);
    const double from_weights = 3 * w_largest / 0x1p32 * (x_length + x_groups);
    return std::sqrt((from_x + from_weights) / 12);
}

PackedMatrix packed(const Routines& routines, const BlockType& type, const char* bytes, int64_t width,
                    int64_t depth, int64_t kernel_size) {
    PackedMatrix matrix({type.storage, type.values, type.bytes, decode_other}, width, depth, routines.panel);
    for (int64_t first = 0; first < width; first += routines.panel)
        matrix.pack(first / routines.panel, bytes + first * matrix.row_bytes(), kernel_size);
    return matrix;
}

Floats multiplied(const Routines& routines, Product product, int64_t rows, int threads) {
    Floats y(rows * product.weights.width, NAN);
    product.y = y.data();
    void* scratch = dirty_scratch();
    for (const ProductTask& task : product_tasks(routines, rows, product.weights.width, threads))
        routines.product(product, task, scratch);
    return y;
}

void products_match_for_any_threads(const Routines& routines) {
    static size_t turn = 0;
    const BlockType& type = kBlockTypes[turn++ % kBlockTypes.size()];
    const bool blocks = type.values > 1, tall = between(0, 4) == 0;
    const int64_t kernel_size = blocks ? 1 : one_of({1, 1, 3, 9}),
                  rows = tall ? between(185, 400) : between(1, 14), width = between(1, tall ? 20 : 140);
    const int64_t channels = blocks ? type.values * between(1, 1280 / type.values)
                                    : one_of({1, between(1, 40), between(1, 1700 / kernel_size)}),
                  depth = channels * kernel_size;
    const Weights weights(type, width * depth);
    const PackedMatrix matrix = packed(routines, type, weights.bytes.data(), width, depth, kernel_size);
    Matrix x(rows, channels), residual(rows, width);
    // A whole block of zeros, or of the largest integers.
    std::fill_n(x.values.begin(), std::min(channels, one_of({0, 40})), float(between(-1, 1)));
    std::vector<Patch> patches(rows);
    for (int64_t r = 0; r < rows; ++r)
        for (int32_t& source : patches[r].rows)
            source = int32_t(kernel_size == 1 ? r : between(-1, rows - 1));
    const Floats bias = noise(width);
    const Product product{matrix.panels(),
                          x.rows(),
                          kernel_size > 1 ? patches.data() : nullptr,
                          kernel_size,
                          between(0, 1) ? bias.data() : nullptr,
                          Activation(between(0, 2)),
                          between(0, 1) ? residual.rows() : Rows{},
                          nullptr};
    const std::string what =
        text("product ", rows, " x ", width, " x ", channels, " x ", kernel_size, ", ", type.name);

    const Floats y = multiplied(routines, product, rows, 1);
    std::vector<double> row(depth);
    for (int64_t r = 0; r < rows; ++r) {
        for (int64_t k = 0; k < depth; ++k)
            row[k] = patches[r].rows[k % kernel_size] < 0
                         ? 0
                         : x.at(patches[r].rows[k % kernel_size], k / kernel_size);
        round_as_declared(routines, type, row);
        for (int64_t c = 0; c < width; ++c) {
            double sum = product.bias ? bias[c] : 0, squares = sum * sum;
            double farthest = 0;  // a running sum rounds at its own size, wherever it ends
            for (int64_t k = 0; k < depth; ++k) {
                const double term = row[k] * weights.values[c * depth + k];
                sum += term;
                squares += term * term;
                farthest = std::max(farthest, std::abs(sum));
            }
            const double added = product.residual.data ? residual.at(r, c) : 0;
            const double size = std::sqrt(squares) + farthest + std::abs(added);
            const double spread = spread_of_shorts(routines, type, row, weights, c);
            expect(what, y[r * width + c], activated(product.activation, sum) + added,
                   size + 6 * spread / (16 * FLT_EPSILON), 16);
        }
    }
    if (multiplied(routines, product, rows, int(between(2, 7))) != y) fail(what, ": depends on the threads");
}

// A row of x that points the way of its weights has the largest sum that their lengths allow.
void the_largest_sum_does_not_overflow(const Routines& routines) {
    const BlockType& type = kBlockTypes[dice() % kBlockTypes.size()];
    const int64_t depth = 256 * between(1, 6);
    const Weights weights(type, depth, true);
    const PackedMatrix matrix = packed(routines, type, weights.bytes.data(), 1, depth, 1);
    const Floats x(weights.values.begin(), weights.values.end());
    const Floats y = multiplied(
        routines, {matrix.panels(), {x.data(), depth}, nullptr, 1, nullptr, Activation::none, {}, nullptr}, 1,
        1);
    const double squares = std::inner_product(x.begin(), x.end(), weights.values.begin(), 0.0);
    const double spread = spread_of_shorts(routines, type, weights.values, weights, 0);
    expect(text("the largest sum of ", type.name), y[0], squares, 0.01 * squares + 6 * spread,
           1 / FLT_EPSILON);
}

// Rounding to integers must not hide an overflow further up.
void a_value_that_is_not_finite_spoils_its_row_alone(const Routines& routines) {
    const BlockType& type = kBlockTypes[dice() % kBlockTypes.size()];
    const int64_t rows = between(1, 8), width = between(1, 5), depth = 256 * between(1, 3),
                  spoiled = between(0, rows - 1);
    const PackedMatrix matrix =
        packed(routines, type, Weights(type, width * depth).bytes.data(), width, depth, 1);
    Floats x = noise(rows * depth);
    x[spoiled * depth + between(0, depth - 1)] = Floats{NAN, INFINITY, -INFINITY}[between(0, 2)];
    const Floats y = multiplied(
        routines, {matrix.panels(), {x.data(), depth}, nullptr, 1, nullptr, Activation::none, {}, nullptr},
        rows, 1);
    for (int64_t i = 0; i < rows * width; ++i)
        if (std::isfinite(y[i]) == (i / width == spoiled))
            fail(type.name, ": row ", i / width, " has ", y[i], " when row ", spoiled, " is not finite");
}

// Through a 1 x 1 product by one, which is exact.
void gelu_is_accurate_from_tail_to_tail(const Routines& routines) {
    const float one = 1;
    const PackedMatrix matrix =
        packed(routines, kBlockTypes[0], reinterpret_cast<const char*>(&one), 1, 1, 1);
    const Floats x = noise(300, float(one_of({1, 4, 9, 1 << 30})) / float(one_of({1, 1, 1000})));
    const Floats y = multiplied(
        routines, {matrix.panels(), {x.data(), 1}, nullptr, 1, nullptr, Activation::gelu, {}, nullptr}, 300,
        1);
    for (size_t i = 0; i < x.size(); ++i) {
        const double expected = activated(Activation::gelu, x[i]);
        expect(text("gelu of ", x[i]), y[i], expected,
               std::abs(expected) + std::min(std::abs(x[i]), 6.f) / 32, 4);
    }
}

// Gives a head's result, from every task.
Floats attended(const Routines& routines, decltype(Routines::attention) attend, const Matrix& q,
                const Matrix& k, const Matrix& v, int64_t length, int64_t width, bool causal) {
    Floats y(length * width, NAN);
    for (int64_t first = 0; first < length; first += routines.block_queries)
        attend({q.rows(), k.rows(), v.rows(), y.data(), width, width, length, first,
                std::min(routines.block_queries, length - first), causal},
               dirty_scratch());
    return y;
}

void attention_matches(const Routines& routines) {
    const bool is_long = between(0, 9) == 0, causal = between(0, 1);
    const bool coarse = routines.coarse_attention && !causal && between(0, 1);
    const int64_t length = is_long ? between(140, 560) : between(1, 70);
    const int64_t width =
        is_long ? between(1, 9) : one_of({between(1, 70), 64, between(kWidestHead - 8, kWidestHead)});
    const Matrix q(length, width, float(one_of({1, 10, 1000})));
    Matrix k(length, width), v(length, width);
    // Equal rows make the largest sums that their lengths allow. A small value must not drown beside others.
    const int64_t alike = one_of({0, 0, 0, length});
    for (int64_t j = 0; j < length; ++j)
        for (int64_t c = 0; c < width; ++c) {
            if (j < alike)
                k.values[j * k.stride + c] = float(k.at(0, c)),
                                        v.values[j * v.stride + c] = float(v.at(0, c));
            if (!alike && j % 3 == 0) v.values[j * v.stride + c] /= 1024;
        }
    const Floats y = attended(routines, coarse ? routines.coarse_attention : routines.attention, q, k, v,
                              length, width, causal);

    const std::string what =
        text("attention ", length, " x ", width, causal ? ", causal" : "", coarse ? ", coarse" : "");
    const double root = std::sqrt(double(width));
    const auto length_of = [&](const Matrix& x, int64_t row) {
        return std::sqrt(
            std::inner_product(x.rows(row).data, x.rows(row).data + width, x.rows(row).data, 0.0));
    };
    for (int64_t i = 0; i < length; ++i) {
        std::vector<double> scores(causal ? i + 1 : length), slips(scores.size()), sizes(scores.size());
        for (size_t j = 0; j < scores.size(); ++j) {
            // A score is a running sum, which rounds at its own size in each step: the slip grows with the
            // width.
            for (int64_t c = 0; c < width; ++c) {
                const double term = q.at(i, c) * k.at(j, c) / root;
                scores[j] += term, slips[j] += scores[j] * scores[j] + 2 * term * term;
            }
            slips[j] = std::sqrt(slips[j] / 12) * FLT_EPSILON;
            // Two roundings, each in steps of a length over 2^15.
            if (coarse) slips[j] += length_of(q, i) * length_of(k, j) / root * 0x1p-15 * std::sqrt(2.0 / 12);
            sizes[j] = length_of(v, j);
        }
        const size_t best = std::max_element(scores.begin(), scores.end()) - scores.begin();
        const double largest = scores[best];
        double total = 0;
        for (double& score : scores) total += score = std::exp(score - largest);
        for (int64_t c = 0; c < width; ++c) {
            double sum = 0, size = 0, moved = 0, reach = 0;
            for (size_t j = 0; j < scores.size(); ++j) sum += scores[j] / total * v.at(j, c);
            for (size_t j = 0; j < scores.size(); ++j) {
                const double share = scores[j] / total;
                size += share * std::abs(v.at(j, c)), reach += share * sizes[j];
                moved += share * std::expm1(5 * slips[j]) * std::abs(v.at(j, c) - sum);
            }
            moved *= std::exp(5 * slips[best]);
            // Terms that are alike round alike, so there the errors of a block's sum add up.
            const double steps = double(std::min<size_t>(scores.size(), 144));
            const double summing = FLT_EPSILON * size * (3 + (alike ? steps / 4 : std::sqrt(steps) / 2));
            expect(what, y[i * width + c], sum, moved + summing + (coarse ? 0x1p-11 * reach : 1e-28),
                   1 / FLT_EPSILON);
        }
    }
}

void coarse_attention_hides_no_nan(const Routines& routines) {
    if (!routines.coarse_attention) return;
    const int64_t length = between(1, 150), width = between(1, 20), row = between(0, length - 1),
                  which = between(0, 2);
    Matrix inputs[]{{length, width}, {length, width}, {length, width}};
    inputs[which].values[row * inputs[which].stride] = NAN;
    const Floats y =
        attended(routines, routines.coarse_attention, inputs[0], inputs[1], inputs[2], length, width, false);
    for (int64_t i = 0; i < length; ++i)
        if (std::isnan(y[i * width]) != (which != 0 || i == row))
            fail("coarse attention: row ", i, " has ", y[i * width], " when input ", which,
                 " has NaN in row ", row);
}

void layer_norm_matches_at_any_offset(const Routines& routines) {
    const int64_t width = between(1, 1300);
    const Floats x = noise(width, float(one_of({0, 1, 1000})) / 100, float(one_of({0, 30}))),
                 gain = noise(width), bias = noise(width);
    Floats y(width, NAN);
    routines.layer_norm(x.data(), gain.data(), bias.data(), 1e-5f, width, y.data());
    double mean = 0, variance = 0;
    for (float value : x) mean += value / double(width);
    for (float value : x) variance += (value - mean) * (value - mean) / double(width);
    const std::string what = text("layer norm ", width);
    for (int64_t i = 0; i < width; ++i)
        expect(what, y[i], (x[i] - mean) / std::sqrt(variance + 1e-5) * gain[i] + bias[i], 2, 3);
}

void log_softmax_matches(const Routines& routines) {
    const int64_t width = one_of({between(1, 40), between(1, 1200), 25055});
    const Floats x = noise(width, float(one_of({1, 20, 5000})), float(one_of({0, -300})));
    Floats y(width, NAN);
    routines.log_softmax(x.data(), width, y.data());
    const double largest = *std::max_element(x.begin(), x.end());
    double total = 0;
    for (float value : x) total += std::exp(value - largest);
    const std::string what = text("log softmax ", width);
    for (int64_t i = 0; i < width; ++i) {
        const double expected = x[i] - largest - std::log(total);
        expect(what, y[i], expected, 1 - expected, 2);
    }
}

void fsmn_matches_up_to_both_ends(const Routines& routines) {
    const int64_t length = between(1, 20), width = between(1, 300), kernel_size = between(1, 15),
                  left = between(0, kernel_size - 1);
    const Matrix v(length, width);
    const Floats filter = noise(kernel_size * width), residual = noise(width);
    const std::string what =
        text("fsmn ", length, " x ", width, ", kernel_size ", kernel_size, ", left ", left);
    for (int64_t t = 0; t < length; ++t) {
        Floats y(width, NAN);
        routines.fsmn({v.rows(t), filter.data(), t % 2 ? residual.data() : nullptr, y.data(), width,
                       kernel_size, left, t, length - t - 1});
        for (int64_t c = 0; c < width; ++c) {
            double sum = 0, squares = 0;  // a running sum rounds at its own size in each step
            const auto add = [&](double term) { sum += term, squares += sum * sum + term * term; };
            for (int64_t lag = 0, at = t - left; lag < kernel_size; ++lag, ++at)
                if (at >= 0 && at < length) add(filter[lag * width + c] * v.at(at, c));
            add(v.at(t, c)), add(t % 2 ? residual[c] : 0);
            expect(what, y[c], sum, std::sqrt(squares / 12), 5);
        }
    }
}

}  // namespace

// properties [CASES [INSTRUCTION_SET ...]]: those that are named must be among those that run.
int main(int argc, char** argv) {
    const int rounds = argc > 1 ? std::stoi(argv[1]) : 200;
    std::set<std::string> missing(argv + std::min(argc, 2), argv + argc);
    const std::vector properties{
        products_match_for_any_threads,     a_value_that_is_not_finite_spoils_its_row_alone,
        gelu_is_accurate_from_tail_to_tail, attention_matches,
        layer_norm_matches_at_any_offset,   log_softmax_matches,
        fsmn_matches_up_to_both_ends,       the_largest_sum_does_not_overflow,
        coarse_attention_hides_no_nan};
    for (const Routines* routines : runnable_routines()) {
        dice.seed(0);
        try {
            for (auto property : properties)
                for (int round = 0; round < rounds; ++round) property(*routines);
        } catch (const Error& error) {
            std::printf("%s: FAILED: %s\n", routines->name, error.what());
            return 1;
        }
        std::printf("%s: %zu properties hold on %d cases each\n", routines->name, properties.size(), rounds);
        missing.erase(routines->name);
    }
    for (const std::string& name : missing) std::printf("%s: FAILED: it did not run\n", name.c_str());
    return !missing.empty();
}
