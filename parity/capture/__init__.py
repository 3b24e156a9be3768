"""Recording the tensors of an unmodified ggml program, and finding taps among tensors by their values."""
