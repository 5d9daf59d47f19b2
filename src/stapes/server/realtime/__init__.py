"""What the WebSocket routes share."""
