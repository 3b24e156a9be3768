"""What both sides are fed: recordings, texts and made-up signals."""
