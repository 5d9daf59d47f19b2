"""Flags into typed settings; progress bars; exit codes."""
