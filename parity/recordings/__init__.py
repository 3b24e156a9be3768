"""A program's graphs in a file. native/include/ggml_parity_record.h writes it; docs/reference/kernels.md has the format."""
