"""From settings to a running engine: placement, precision, self-check, memory sizing and warm-up."""
