"""Compares a provider's own bill with the recorded steps. It never changes a step."""
