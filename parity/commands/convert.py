from convert.cli import add_arguments, run

__all__ = ["add_arguments", "run"]
