"""Explains one run from its stored steps: its tree, its cost, its prompts, and how it differs from other runs."""
