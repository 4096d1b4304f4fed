"""Keeps the results of a run's calls on disk, so that a later attempt replays them.

`checkpoint` is the entry point. `store` opens its `log_file`, `occurrences` matches its calls, `spend` carries its
limits over, and `values` encodes the results of its tools. A run with no checkpoint imports none of them.
"""
