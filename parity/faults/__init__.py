"""The catalogue's entries, a file for each kind of fault."""
