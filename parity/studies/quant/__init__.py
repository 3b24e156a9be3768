"""`parity quant`: what each weight type loses on the user's audio, and the smallest recipe that loses little."""
