"""What a person saw of a session."""
