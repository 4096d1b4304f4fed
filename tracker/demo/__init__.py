"""`runtab demo`: sample history, and example agents running live against a scripted provider."""

# A file in the data directory, in which the process that seeds the database passes a key and a link to the supervisor.
ACCESS_FILE_NAME = "access.json"
