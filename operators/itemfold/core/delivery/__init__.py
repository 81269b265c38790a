"""Whether a session's records have all come, and only once."""
