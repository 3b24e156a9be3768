"""Where the ggml port makes each fault of the catalogue, and which it cannot make."""

PLACES = {
    ("whisper", "pos_emb"): "positions-recomputed",
    ("qwen3-asr", "subsample_out"): """
        ragged-chunk chunk-padding-value chunk-padding-repeated not-chunked chunk-size convolution-padding
        convolution-shifted same-padding convolution-unpadded kernel-reversed kernel-axes-swapped flatten-order""",
    ("qwen3-asr", "pos_add_out"): """
        first-position sinusoids-interleaved cosines-first sinusoid-base positions-run-on sinusoid-rates
        positions-missing positions-scaled padding-not-trimmed padding-partly-trimmed""",
    ("qwen3-asr", "block_1_out"): """
        attention-option norm-epsilon epsilon-outside-the-root tanh-gelu quick-gelu softmax-axis bias-dropped
        mean-not-removed unbiased-variance causal-mask padding-visible last-keys-hidden heads-interleaved
        modules-swapped wrong-weights bias-twice bias-after-activation gelu-table""",
    ("sensevoice", "prefix_lid"): "language-option",
    ("sensevoice", "prefix_textnorm"): "itn-option",
    ("sensevoice", "embed_out"): "input-scale",
    ("sensevoice", "encoders_1_out"): "fsmn-skip-dropped fsmn-dropped fsmn-leak",
    ("sensevoice", "ctc_log_probs"): "logarithm-missing",
    ("qwen3-embedding", "block_1_out"): """
        activation attention-scale-missing attention-scale-twice attention-scale residual-dropped gain-plus-one
        norm-after-rope rope-base rope-pairing rope-missing attention-windows sliding-window
        causal-mask-off-by-one rows-lost rows-added rows-zeroed weight-transposed q-and-k-swapped key-heads-tiled
        layers-swapped output-shifted output-transposed norm-skipped norm-twice norm-not-scaled
        activation-skipped step-skipped branch-skipped activation-added residual-from-norm post-norm
        parallel-branches output-scaled output-offset one-frame one-channel one-nan one-head weight-scaled""",
    ("qwen3-embedding", "hidden_states"): "residual-added",
}
REASONS = {
    "it is in the front end, which is no graph": """
        zero-padding end-padding edge-padding features-padded audio-not-padded audio-padded frames-not-centred
        frames-centred edges-not-snipped frame-offset window-symmetry window-shape mel-scale mel-triangles
        filter-area lowest-frequency highest-frequency fft-size magnitude-spectrum frame-count sample-scale
        log-floor log-floor-added logarithm-base rescaling-missing clamp-by-pieces clamp-before-cut clamp-missing
        clamp-range pre-emphasis pre-emphasis-of-the-signal dc-removal cmvn-skipped cmvn-twice cmvn-form lfr-edges
        lfr-offset lfr-unpadded lfr-order dither""",
    "it only rounds weights, and a cast is the identity in a graph": "weight-quantized weights-rounded",
    "it only rounds activations, and a cast is the identity in a graph": """
        tap-rounded convolution-input-rounded convolution-in-f16 product-input-in-f16 product-input-in-bf16
        product-input-in-q8 keys-and-values-rounded attention-rounded activations-rounded""",
    "it only rounds inside a kernel, which a graph does not show": "attention-sums-in-f16 f16-accumulation f16-norm",
}
PLACE_OF = {id: place for place, ids in PLACES.items() for id in ids.split()}
EXCLUDED = {id: reason for reason, ids in REASONS.items() for id in ids.split()}
