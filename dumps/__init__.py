"""Named tensors: the dump format, tap tables, importers and the hooked upstream references."""

from dumps.errors import DumpError
from dumps.format import Dump
from dumps.importers import load

__all__ = ["Dump", "DumpError", "load"]
