"""Running the reference: the truth, honest runs and replay. Importing its modules imports torch."""
