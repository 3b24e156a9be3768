"""The two things that an engine is judged with: the reference, and the file under test."""
