"""A lossy index of content and errors, which tells a search the few runs that may contain its text.

The ledger queues the runs that change (`queue`). A job hashes their text into a segment (`builder`, `signatures`).
A search reads the queued runs, and those whose signatures match (`candidates`).
"""
