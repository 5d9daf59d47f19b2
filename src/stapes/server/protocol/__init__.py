"""The schemas of requests and replies, in one file for each API."""
