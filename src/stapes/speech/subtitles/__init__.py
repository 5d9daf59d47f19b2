"""Subtitles: the options, where text may break, the cues with their times, and the file formats."""
