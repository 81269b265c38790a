"""Warehouse tables, and what the tokens cost."""
