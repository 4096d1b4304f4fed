"""Converts spans to steps: `mapping` extracts a span's fields with the `dialects`, and `convert` builds the step."""
