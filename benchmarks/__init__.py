"""Times runtab through its public interfaces. Run `python -m benchmarks --help`."""
