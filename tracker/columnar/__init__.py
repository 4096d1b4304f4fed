"""A column store: copies of past steps and runs as arrays, which are scanned far faster than database rows."""
