"""Stores the output topics in SQLite, and serves histories, transcripts, feeds and restores from there."""
