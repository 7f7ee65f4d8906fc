"""`enable()` and its kin: which calls come to us, and how they get here."""
