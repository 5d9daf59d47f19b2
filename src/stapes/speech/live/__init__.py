"""Transcribing audio while it arrives."""
