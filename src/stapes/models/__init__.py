"""One folder per model family, the layers that they share, and checkpoint loading."""
