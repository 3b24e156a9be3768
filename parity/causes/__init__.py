"""Why a step fails: the search among known faults. Importing its modules imports torch."""
