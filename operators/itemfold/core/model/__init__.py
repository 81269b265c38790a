"""A session's state, and the only ways to change it."""
