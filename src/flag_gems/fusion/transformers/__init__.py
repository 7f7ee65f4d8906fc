"""What is particular to transformers, which is never imported from here."""
