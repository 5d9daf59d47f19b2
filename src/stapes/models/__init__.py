"""One home per model family, and checkpoint loading."""
