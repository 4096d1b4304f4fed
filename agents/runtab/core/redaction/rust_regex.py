"""Access to the Rust regex engine in pydantic-core, which searches in linear time and far faster than `re`."""

from collections.abc import Callable
from functools import cache

type Prefilter = Callable[[str | bytes], bool]


@cache
def compile_prefilter(pattern: str) -> Prefilter:
    """Return a function that reports whether a text contains `pattern`.

    A string validator with a `pattern` constraint is the only interface to that engine.
    """
    from pydantic_core import SchemaValidator, core_schema  # deferred, to keep `import runtab` fast

    return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python
