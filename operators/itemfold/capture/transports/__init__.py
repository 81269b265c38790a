"""Standing between clients and a server."""
