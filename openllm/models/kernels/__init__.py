"""The hot spots: attention within documents, matrix products, and the output layer with its loss."""
