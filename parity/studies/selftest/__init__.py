"""`parity selftest`: faults must be caught, located and named, and honest variants must pass."""
