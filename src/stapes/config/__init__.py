"""What the user chose, from flags, keywords and environment variables."""
