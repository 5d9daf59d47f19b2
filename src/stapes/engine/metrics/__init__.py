"""What the engine tells of itself: statistics, profiles, and the requests that it is running."""
