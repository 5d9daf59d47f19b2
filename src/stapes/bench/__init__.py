"""Load generation for any OpenAI-compatible server. It speaks only HTTP."""
