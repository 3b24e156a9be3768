"""The numerical core: distances, floors, limits and rows. It needs NumPy alone."""
