"""The kinds of work that need no paged cache."""
