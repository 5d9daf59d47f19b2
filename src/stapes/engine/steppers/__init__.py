"""The steppers for work that needs no paged cache."""
