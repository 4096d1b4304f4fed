"""A run's outcome: the `name` of its rollup row in the `run` dimension, which encodes its status and looping flag."""

_LOOPING_SUFFIX = " looping"


def build_outcome(status: str, is_looping: bool) -> str:
    return f"{status}{_LOOPING_SUFFIX}" if is_looping else status


def get_outcome_status(outcome: str) -> str:
    return outcome.removesuffix(_LOOPING_SUFFIX)
