"""What flaggems-setup does. Nothing here imports torch."""
