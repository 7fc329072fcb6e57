"""Tracing a user's Python function into a `Program`."""
