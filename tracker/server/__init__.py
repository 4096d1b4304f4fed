"""`runtab serve`: the supervisor, its child processes, and the routing of requests."""
