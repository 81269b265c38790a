"""Full-text search of conversations, from an index beside the database."""
