"""What stock PyTorch's operators do, for the converter, the compile backend and `recompute`."""
