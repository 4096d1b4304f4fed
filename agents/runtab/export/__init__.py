"""Delivers steps to the tracker: queue, encode, buffer, send, and spool to disk during an outage."""
