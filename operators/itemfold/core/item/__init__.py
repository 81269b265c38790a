"""One copy of an item, and when two are the same."""
