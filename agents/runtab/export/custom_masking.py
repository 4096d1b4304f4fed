"""Applies the masking that `init` was asked for: personal data, then the user's `mask` function."""

from typing import Any

from runtab.config import Config
from runtab.core import redaction
from runtab.core.redaction import personal_data
from runtab.export.drop_counter import DropCounter


class CustomMasker:
    def __init__(self, config: Config, drop_counter: DropCounter) -> None:
        self._mask = config.mask
        self._mask_personal_data = config.mask_personal_data
        self._drop_counter = drop_counter

    def __call__(self, content: dict[str, Any]) -> dict[str, Any] | None:
        """Return `content` with its values masked. If `mask` fails, count a drop and return None."""
        try:
            return {name: self._mask_value(value) for name, value in content.items()}
        except BaseException as error:  # even SystemExit, which would end the encoder thread
            # The error's message may quote the content.
            self._drop_counter.increment("content", "unreadable", f"mask failed with {type(error).__name__}")
            return None

    def _mask_value(self, value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {self._mask_value(name): self._mask_value(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [self._mask_value(item, key) for item in value]
        if self._mask_personal_data and personal_data.is_personal_value(key, value):
            return redaction.MASK
        return self._mask_text(value) if isinstance(value, str) else value

    def _mask_text(self, text: str) -> str:
        if self._mask_personal_data:
            text = personal_data.mask_text(text)
        if self._mask is None:
            return text
        masked: object = self._mask(text)
        if not isinstance(masked, str):
            raise TypeError(f"mask must return a string, not {type(masked).__name__}.")
        return masked
