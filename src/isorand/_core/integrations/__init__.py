"""Integrations with other libraries and languages."""
