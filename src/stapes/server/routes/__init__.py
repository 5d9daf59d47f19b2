"""The routes: parse, call the layer below, format."""
