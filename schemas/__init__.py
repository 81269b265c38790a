"""The published schemas, and the code that writes them."""
