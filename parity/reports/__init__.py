"""Reports. Each reads a `Judgement` and nothing else."""
