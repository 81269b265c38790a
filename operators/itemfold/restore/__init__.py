"""Writing threads into a Codex home that lacks them, so that Codex can resume them there."""
