"""Metrics, logs and health routes."""
