"""Did the backend compute a program's graphs rightly? No checkpoint and no reference enter."""
