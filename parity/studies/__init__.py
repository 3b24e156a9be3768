"""Commands that measure, each with a report of its own."""
