"""Django's PostgreSQL backend, with a queue of prepared statements that share a round trip."""
