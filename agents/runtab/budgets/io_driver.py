"""Runs a sans-I/O generator, either blocking or from asyncio, so that admission is written once for both.

The generator yields each blocking operation: a function to call, or an `AsyncCapableOperation`. It receives the
operation's result, or its exception.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from concurrent.futures import ThreadPoolExecutor

MAX_THREADS = 16


class AsyncCapableOperation(ABC):
    """An operation that has an asynchronous form, and so needs no thread."""

    @abstractmethod
    def run(self) -> Any: ...

    @abstractmethod
    async def run_async(self) -> Any: ...


type BlockingOperation = AsyncCapableOperation | Callable[[], Any]
type OperationGenerator[Result] = Generator[BlockingOperation, Any, Result]


class IODriver:
    def __init__(self) -> None:
        # Not the event loop's default executor, where a slow tracker could starve the host's DNS lookups.
        self._executor: ThreadPoolExecutor | None = None

    def run_generator(self, generator: OperationGenerator[None]) -> None:
        try:
            operation = next(generator)
            while True:
                try:
                    result = operation() if callable(operation) else operation.run()
                except Exception as error:
                    operation = generator.throw(error)
                else:
                    operation = generator.send(result)
        except StopIteration:
            return

    async def run_generator_async(self, generator: OperationGenerator[None]) -> None:
        """Like `run_generator`, without blocking the event loop. If nothing is yielded, it never suspends."""
        try:
            operation = next(generator)
            while True:
                try:
                    result = await self.run_operation_async(operation)
                except Exception as error:
                    operation = generator.throw(error)
                else:
                    operation = generator.send(result)
        except StopIteration:
            return

    async def run_operation_async(self, operation: BlockingOperation) -> Any:
        if not callable(operation):
            return await operation.run_async()
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        try:
            self._executor = self._executor or ThreadPoolExecutor(MAX_THREADS, "runtab-admit")
            future = asyncio.get_running_loop().run_in_executor(self._executor, operation)
        except RuntimeError:
            # The loop is not asyncio's, or the interpreter is exiting. Blocking is safer than skipping the budget.
            return operation()
        return await future


def get_running_loop() -> AbstractEventLoop | None:
    """Return the asyncio event loop that is running in this thread, if any, without importing asyncio."""
    events = sys.modules.get("asyncio.events")
    return events._get_running_loop() if events else None
