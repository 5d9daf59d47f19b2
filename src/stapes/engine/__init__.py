"""Sequences into tokens. It knows no model family by name and no HTTP."""
