"""Which item a copy is, and what becomes of a timeline."""
