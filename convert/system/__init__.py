"""Plumbing that knows no model: whole-file writes, the cache folder, digests and imports."""
