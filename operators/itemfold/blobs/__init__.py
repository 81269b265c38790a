"""Long strings, stored once for each session under their digest."""
