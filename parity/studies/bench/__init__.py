"""`parity bench`: our engine and its peers on the same weights, input and thread count."""
