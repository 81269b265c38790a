"""Publishing a Codex home as it grows, with nothing in front of the server."""
