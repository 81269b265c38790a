"""Threads and turns: when they open, which timeline they are on, and when their state goes."""
