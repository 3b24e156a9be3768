"""The things that can be judged. Each turns inputs into dumps, and knows nothing of the reference."""
