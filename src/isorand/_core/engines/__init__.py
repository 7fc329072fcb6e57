"""Bit generators: Philox and its counter layout, cuRAND's engines, and quasi-random sequences."""
