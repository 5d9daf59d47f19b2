"""The words that a caller brings: hotwords, corrections and the names of speakers."""
