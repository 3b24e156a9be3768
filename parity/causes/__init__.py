"""Why a step fails: a catalogue of faults, and a search for the one that replay confirms."""
