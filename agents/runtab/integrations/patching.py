"""Patches a library without importing it."""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from types import ModuleType
from typing import Any

import wrapt

from runtab.internal_errors import logger, suppress_internal_errors

type Args = tuple[Any, ...]
type Kwargs = dict[str, Any]
type Method = Callable[..., Any]
type Wrapper = Callable[[Method, Any, Args, Kwargs], Any]  # as wrapt defines it


def patch_on_import(module_name: str, patch_module: Callable[[ModuleType], None]) -> None:
    """Call `patch_module` now if the host has imported `module_name`, and otherwise once it does."""

    def run_patch(module: ModuleType) -> None:
        with suppress_internal_errors:
            patch_module(import_module(module_name))  # waits if another thread is still importing it

    wrapt.register_post_import_hook(run_patch, module_name)


def wrap_on_import(module_name: str, attribute_path: str, wrapper: Wrapper) -> None:
    """Wrap the function at the dotted `attribute_path` of a module. Log a warning if this version lacks it."""
    _patch_attribute(module_name, attribute_path, lambda original: wrapt.FunctionWrapper(original, wrapper))


def replace_on_import(module_name: str, attribute_path: str, create_replacement: Callable[[Any], Method]) -> None:
    """Like `wrap_on_import`, with the plain function `create_replacement(original)`, which is cheaper to call.

    `original` takes the instance as its first argument, even if it is another library's wrapper.
    """

    def create_method(descriptor: Any) -> Method:
        return wraps(descriptor)(create_replacement(descriptor.__get__(None, object)))

    _patch_attribute(module_name, attribute_path, create_method)


def _patch_attribute(module_name: str, attribute_path: str, factory: Callable[..., Any]) -> None:
    def patch_module(module: ModuleType) -> None:
        try:
            wrapt.wrap_object(module, attribute_path, factory)
        except AttributeError:
            logger.warning(
                "runtab does not support this version of %s, which has no %s. Upgrade both.",
                module_name,
                attribute_path,
            )

    patch_on_import(module_name, patch_module)
