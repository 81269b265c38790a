"""The cache's routes."""
