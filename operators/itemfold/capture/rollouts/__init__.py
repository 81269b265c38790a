"""Backfill: Codex's rollout files, translated into the messages that a live server would have sent."""
