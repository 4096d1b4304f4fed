"""Readers of a provider's costs: its cost API, or a CSV file. Each returns a `Statement`."""
