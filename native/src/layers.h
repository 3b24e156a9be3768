// The layers that architectures are written in. Each takes the scope that holds its weights.
#pragma once

#include "activation.h"
#include "graph.h"

namespace engine {

// What a product gives: `activation(x W' + bias) + residual`, in rows of `width`.
struct Out {
    explicit Out(int64_t width) : width(width) {}

    Out no_bias() const { return with(&Out::bias, false); }
    Out then(Activation function) const { return with(&Out::activation, function); }
    Out plus(Tensor x) const { return with(&Out::residual, x); }

    int64_t width;
    bool bias = true;
    Activation activation = Activation::none;
    Tensor residual = nullptr;

private:
    template <class T>
    Out with(T Out::* field, T value) const {
        Out copy = *this;
        copy.*field = value;
        return copy;
    }
};

// A convolution with kernel 3 and padding 1. Its input is one image per segment, `height` lines of
// `widths[i]` pixels, and a pixel is a row. With `planar` off the height is 1 and the kernel slides along
// time alone.
struct Convolution {
    Segments widths;
    int64_t stride;
    bool planar = false;
    int64_t height = 1;

    int64_t shrunk(int64_t length) const { return (length - 1) / stride + 1; }
    Segments out_widths() const;
    Shape weight_shape(int64_t in, int64_t out) const {
        return planar ? Shape{out, in, 3, 3} : Shape{out, in, 3};
    }
};

// Rows attend within their own segment. Query head h reads key head h / (heads / key_heads).
struct Attention {
    Segments segments;
    int64_t heads;
    int64_t key_heads = heads;
    bool causal = false;
};

// FSMN memory: each channel is filtered along time, and coefficient `left` lies on the current row.
struct Memory {
    Segments segments;
    int64_t kernel_size;
    int64_t left;
};

// One of several products of the same input, such as the queries. It has no activation or residual.
struct Projection {
    const char* name;
    Out out;
};

Tensor linear(Scope m, Tensor x, const Out& out);
std::vector<Tensor> linears(Scope m, Tensor x, const std::vector<Projection>& projections);
Tensor convolution(Scope m, Tensor x, const Convolution& shape, const Out& out);
Tensor layer_norm(Scope m, Tensor x, float epsilon = 1e-5f);
Tensor rms_norm(Scope m, Tensor x, float epsilon);
Tensor attention(Scope m, Tensor q, Tensor k, Tensor v, const Attention& shape);
Tensor fsmn(Scope m, Tensor v, const Memory& shape, Tensor residual);  // v + filter(v) + residual
Tensor log_softmax(Scope m, Tensor x);

// The pre-norm transformer block that Whisper, Qwen3-ASR and Fun-ASR-Nano's adaptor share.
struct Block {
    Attention attention;
    int64_t hidden;
    Activation activation;
    float epsilon = 1e-5f;
    bool key_bias = true;
};
Tensor transformer_block(Scope m, Tensor x, const Block& shape);
Tensor feed_forward(Scope m, Tensor x, int64_t hidden, Activation activation, Tensor residual);

Tensor relu(Scope m, Tensor x);
Tensor less_row_maxima(Scope m, Tensor x);

// Row `indices[i]` of x; the index one past the last row gives zeros.
Tensor gather(Scope m, Tensor x, const std::vector<int32_t>& indices);
Tensor columns(Scope m, Tensor x, int64_t first, int64_t count);
Tensor rows(Scope m, Tensor x, int64_t first, int64_t count);
Tensor join_rows(Scope m, std::vector<Tensor> parts, int axis = 1);

// first, first + 1, ... starting again in each segment.
std::vector<int32_t> positions(const Segments& segments, int32_t first = 0);
// One row per position: sines, then cosines, at wavelengths from 2 pi to 10,000 * 2 pi.
Tensor sinusoids(Scope m, const std::vector<int32_t>& positions, int64_t width);

}  // namespace engine
