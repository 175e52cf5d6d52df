"""Process groups, and starting ranks."""
