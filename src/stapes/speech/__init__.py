"""Recordings into sequences and back. Every route and command shares this one pipeline."""
