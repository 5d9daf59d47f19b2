"""Where `stapes transcribe` and `stapes render` write their transcripts, and in which formats."""
