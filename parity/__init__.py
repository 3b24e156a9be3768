"""Compare an engine with upstream, tap by tap. The interface is the `parity` command."""
