"""Runs the layers on a padded batch's live tokens alone. docs/padding.md describes it."""
