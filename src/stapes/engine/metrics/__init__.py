"""What the engine reports about itself: statistics, profiles, and the requests that it is running."""
