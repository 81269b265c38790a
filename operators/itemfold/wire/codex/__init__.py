"""What Codex calls things, and the shapes of its messages. No other package spells out a method or a view."""
