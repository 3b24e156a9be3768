"""Recording the tensors of an unmodified ggml program."""
