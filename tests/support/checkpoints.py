"""Attempts of a run that has a checkpoint."""

from contextlib import contextmanager, suppress

import runtab


class Interrupted(Exception):
    pass


@contextmanager
def run_unfinished_attempt(name="bot", checkpoint="job-42", **options):
    """Run the block as an attempt that then fails, so that its checkpoint is kept."""
    with suppress(Interrupted), runtab.run(name, checkpoint=checkpoint, **options) as run:
        yield run
        raise Interrupted


def run_two_attempts(function, **options):
    """Return what `function` returns in an unfinished attempt, and then in the next one."""
    results = []
    for _ in range(2):
        with run_unfinished_attempt(**options):
            results.append(function())
    return results
