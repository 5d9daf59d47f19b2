"""Transcriptions that outlive their connection, and the server."""
