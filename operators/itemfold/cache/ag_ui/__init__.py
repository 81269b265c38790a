"""A transcript, as the events of the AG-UI protocol."""
