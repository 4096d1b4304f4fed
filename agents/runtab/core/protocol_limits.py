"""Limits of the native protocol that the SDK needs at run time, when it does not import `protocol`."""

DEFAULT_HOLD_TTL_S = 40
MAX_HOLD_TTL_S = 50  # so that a hold expires within a minute of its process exiting
MAX_ANCESTORS = 200
MAX_HOLD_BATCH_SIZE = 1000
MAX_ENCLOSING_AGENTS = 100
MAX_HEARTBEAT_RUNS = 5000
