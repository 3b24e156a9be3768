"""What was asked, checked and made into objects."""
