"""ATen's common losses, and cross-entropy fused with its softmax."""
