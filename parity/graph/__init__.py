"""A ggml program's graphs as data, and their interpreter. It needs NumPy alone."""
