"""Runs, steps and model calls: the spans that the SDK records."""
