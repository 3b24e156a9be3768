"""Running the reference: the truth, replay, and the search for causes. Importing its modules imports torch."""
