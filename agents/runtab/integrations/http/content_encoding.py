"""Incremental decompression of a body that the HTTP library hands over undecoded."""

import zlib
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

type Decompress = Callable[[bytes], bytes]

_GZIP_OR_ZLIB_WINDOW_BITS = zlib.MAX_WBITS | 32


def create_decompressor(content_encoding: str) -> Decompress | None:
    """Return a function that decodes successive chunks in `content_encoding`, or None if there is nothing to decode.

    Data that cannot be decoded yields no output, so that the call's usage is estimated.
    """
    names = [name for name in content_encoding.lower().replace(",", " ").split() if name in _DECOMPRESSOR_FACTORIES]
    if not names:
        return None
    stages = [_DECOMPRESSOR_FACTORIES[name]() for name in reversed(names)]

    def decompress(chunk: bytes) -> bytes:
        try:
            for stage in stages:
                chunk = stage(chunk)
        except Exception:  # each codec has its own error class
            return b""
        return chunk

    return decompress


class _FrameDecompressor:
    """Decodes consecutive gzip members or zstd frames, each of which needs a new decompression object."""

    def __init__(self, create_object: Callable[[], Any]) -> None:
        self._create_object = create_object
        self._object = create_object()

    def __call__(self, chunk: bytes) -> bytes:
        output = b""
        while chunk:
            if self._object.eof:
                self._object = self._create_object()
            output += self._object.decompress(chunk)
            chunk = self._object.unused_data
        return output


def _create_gzip_decompressor() -> Decompress:
    return _FrameDecompressor(lambda: zlib.decompressobj(_GZIP_OR_ZLIB_WINDOW_BITS))


def _create_zstd_decompressor() -> Decompress:
    from compression.zstd import ZstdDecompressor

    return _FrameDecompressor(ZstdDecompressor)


def _create_brotli_decompressor() -> Decompress:
    """An HTTP library accepts `br` only if the host has installed one of these two packages."""
    module_name = next(filter(find_spec, ("brotli", "brotlicffi")), None)
    if module_name is None:
        return lambda chunk: b""
    decompress: Decompress = import_module(module_name).Decompressor().process
    return decompress


_DECOMPRESSOR_FACTORIES: dict[str, Callable[[], Decompress]] = {
    "gzip": _create_gzip_decompressor,
    "x-gzip": _create_gzip_decompressor,
    "deflate": _create_gzip_decompressor,
    "zstd": _create_zstd_decompressor,
    "br": _create_brotli_decompressor,
}
