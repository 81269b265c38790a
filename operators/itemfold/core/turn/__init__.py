"""What one turn keeps track of: its responses, views, waiting requests and gaps."""
