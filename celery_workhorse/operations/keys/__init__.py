"""What is stored under each encryption key, and rotating the keys."""
