"""A run as it is stored, in its folder and on the Hub. Nothing here imports torch."""
