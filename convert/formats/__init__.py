"""The files that runtimes load: writing them, reading them and checking them."""
