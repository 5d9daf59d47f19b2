"""Transcribing whole recordings: one, many in shared batches, or one that was interrupted."""
