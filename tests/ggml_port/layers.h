// The layers that the encoders share, each with the mistakes that can be made in it.
#pragma once

#include "graph.h"

using Layer = std::function<Tensor(Tensor)>;
struct Branch {
    Layer norm, layer;
};
struct Heads {
    Tensor q, k, v;  // each [channels, heads, rows]
};

// The step that ends in `tap`.
Tensor step(Graph& g, Name tap, Tensor x, const Layer& layer);
Tensor first_rows(Graph& g, Tensor x, int64_t count);
Tensor linear(Graph& g, Name name, Tensor x);
Tensor layer_norm(Graph& g, Name name, Tensor x);
Tensor gelu(Graph& g, Tensor x);
Tensor sinusoids(Graph& g, int first, int64_t rows, int64_t width);
Tensor split_heads(Graph& g, Tensor x, int64_t heads);
// Null if every key is visible.
Tensor mask(Graph& g, int64_t rows, const std::function<bool(int query, int key)>& visible,
            ggml_type type = GGML_TYPE_F32);
Tensor flash_attention(Graph& g, Heads heads, Tensor mask);
Tensor block(Graph& g, Tensor x, const Branch& attention, const Branch& feed_forward);
// Whisper's block, which is Qwen3-ASR's too.
Tensor gelu_block(Graph& g, Name name, Tensor x, const std::function<Tensor(Heads)>& attention);
