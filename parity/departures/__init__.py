"""Where a graph and upstream part, found by pairing nodes with calls by their values."""
