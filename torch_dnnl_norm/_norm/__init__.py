"""What the norms share: the epilogue, the kernel operators, and the layouts of their results."""
