"""Detects template variables that do not resolve, which Django would silently treat as empty or false."""

import logging
from contextlib import contextmanager
from unittest.mock import patch

from django.conf import settings

# Django renders these without a request, so the variables of context processors are undefined.
_TEMPLATES_WITHOUT_REQUEST = {"500.html", "accounts/unavailable.html"}
_CONTEXT_PROCESSOR_VARIABLES = {"project", "messages"}


class _FailedLookupHandler(logging.Handler):
    """Collects the debug record that Django logs for each failed lookup, including those in `if` and `for` tags."""

    def __init__(self):
        super().__init__()
        self.failures = set()

    def emit(self, record):
        if record.levelno != logging.DEBUG:
            return
        variable_name, template_name = record.args
        if template_name in _TEMPLATES_WITHOUT_REQUEST and variable_name in _CONTEXT_PROCESSOR_VARIABLES:
            return
        # Ninja reads schema fields with the template engine's resolver, outside any template.
        if template_name != "unknown" and not _is_library_template(template_name):
            self.failures.add(f"{template_name}: {variable_name}")


def _is_library_template(template_name):
    """A partial is logged under its bare name, so only a name with a suffix can identify a library's file."""
    [directory] = settings.TEMPLATES[0]["DIRS"]
    return template_name.endswith(".html") and not (directory / template_name).exists()


@contextmanager
def fail_on_undefined_template_variables():
    """On exit, fail if a lookup failed in one of the project's templates, in any thread."""
    logger = logging.getLogger("django.template")
    handler = _FailedLookupHandler()
    previous_level = logger.level
    logger.setLevel(logging.DEBUG)
    try:
        with patch.multiple(logger, handlers=[handler], propagate=False):
            yield
    finally:
        logger.setLevel(previous_level)
    assert not handler.failures, f"Undefined template variables: {sorted(handler.failures)}"
