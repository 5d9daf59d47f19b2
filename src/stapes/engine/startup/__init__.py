"""From settings to a running engine: placement, precision, memory sizing and warm-up."""
