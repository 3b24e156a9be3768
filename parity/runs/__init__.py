"""Putting an engine and a judge together: live runs, sweeps, and dumps that are written or compared."""
