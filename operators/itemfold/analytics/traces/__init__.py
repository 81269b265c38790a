"""Turns as OpenTelemetry traces. See docs/traces.md."""
