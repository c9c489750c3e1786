"""Our own, faster implementations of the most used architectures."""
