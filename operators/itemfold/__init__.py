"""Fold Codex App Server events into one history per conversation."""
