"""Regression gates: `freeze` stores what upstream computes, and `gate` judges an engine against it."""
