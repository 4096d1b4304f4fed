"""Erases an end user: deletes their content, and replaces their id with a random pseudonym. No total changes."""
