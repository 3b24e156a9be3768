"""Finding taps among tensors by their values. It needs NumPy alone."""
