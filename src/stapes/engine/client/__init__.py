"""The engine as its callers see it: asynchronous, and restarted when it dies. Nothing here needs PyTorch."""
