"""Runs the background jobs that `tracker.operations.job_schedule` lists."""
