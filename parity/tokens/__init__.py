"""A runtime's tokens, and the tokenizer in a file, against upstream's own tokenizer."""
