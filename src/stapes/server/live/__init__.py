"""The WebSocket protocols, each an adapter over one live session."""
