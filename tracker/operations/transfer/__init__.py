"""Exports and imports a whole install as JSON Lines, on either database. docs/data.md describes the format."""
