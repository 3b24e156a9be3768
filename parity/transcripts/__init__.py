"""`parity transcripts`: what model files say in their runtimes, beside what upstream says."""
