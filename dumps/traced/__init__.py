"""Any PyTorch module as the reference. Its taps and operations are found by watching it run.

`arrays` and `table` import no torch, so that a gate can use them.
"""
