class DumpError(Exception):
    """A dump that cannot be read, or a reference that cannot be built. The message gives cause and fix."""
