"""Holds and steps for clients that send the shapes of provider requests, as `core.exchange_protocol` defines."""
