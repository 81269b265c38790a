"""Reading Codex's rollout files as the messages that a live server would have sent."""
