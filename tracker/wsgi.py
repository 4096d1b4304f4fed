"""The WSGI application, for any WSGI server."""

from tracker.server.process_entrypoints import call_with_django

application = call_with_django("tracker.server.web.create_application")
