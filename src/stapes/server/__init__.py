"""The HTTP server: parse, call the pipeline, format. This process never imports PyTorch."""
