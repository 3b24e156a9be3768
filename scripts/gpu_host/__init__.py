"""The parts of scripts/gpu-report. All but `checks` run before anything is installed, on the standard library alone."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
