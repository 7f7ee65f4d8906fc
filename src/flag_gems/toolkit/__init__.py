"""What the `flaggems` commands do."""
