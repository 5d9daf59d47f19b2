"""Telling who speaks."""
