"""The base class of forms that edit stored values, which detects concurrent edits (optimistic locking)."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from django import forms
from django.http import QueryDict
from django.utils.crypto import salted_hmac

from tracker.accounts.project_lock import lock_project

CONFLICT_MESSAGE = (
    "Someone else changed these settings after you opened the page, so nothing was saved. "
    "The form has their changes, with the rest of yours. Check it, and save again."
)

type ValueLoader = Callable[[], dict[str, Any]]


class EditForm(forms.Form):
    """A form that is saved only if the stored values are those that it was rendered with.

    `load_values` reads them from the database, by field name. A value under any other name is compared but never
    shown, which suits a secret. A form that creates an object has no `load_values`.
    """

    def __init__(self, data: QueryDict | None, load_values: ValueLoader | None = None, **options: Any) -> None:
        super().__init__(data, **options)
        self._load_values = load_values or dict
        stored_values = self._load_values()
        self.initial = {**self.initial, **stored_values}
        self.fields["revision"] = forms.CharField(
            required=False, initial=_build_revision(stored_values), widget=forms.HiddenInput({"id": False})
        )

    def full_clean(self) -> None:
        """Leave `revision` out of `cleaned_data`, which views pass on as keyword arguments."""
        super().full_clean()
        if self.is_bound:
            self.cleaned_data.pop("revision", None)

    @contextmanager
    def lock_for_save(self, project_id: int) -> Iterator[None]:
        """Run the block under the project's lock, or raise `ValidationError` if the stored values have changed."""
        with lock_project(project_id):
            if submitted_digests := self.data.get("revision", "").split():
                stored_values = self._load_values()
                changed_values = {
                    name: value
                    for name, value in stored_values.items()
                    if _hash_value(name, value) not in submitted_digests
                }
                if changed_values:
                    self._show_values({**changed_values, "revision": _build_revision(stored_values)})
                    raise forms.ValidationError(CONFLICT_MESSAGE, code="conflict")
            yield

    def _show_values(self, values: Mapping[str, Any]) -> None:
        """Replace the submitted values with `values`, and mark each visible field that this changes."""
        data = QueryDict(mutable=True)
        data.update(self.data)
        self.data = data
        for field in self:
            if field.name not in values:
                continue
            submitted_value = field.data
            value = values[field.name]
            data.setlist(field.html_name, value if isinstance(value, list) else [value])
            if not field.is_hidden:
                is_typed = field.widget_type in ("text", "number", "textarea") and submitted_value
                suffix = f" Your form had “{submitted_value}”." if is_typed else ""
                self.add_error(field.name, f"Someone else changed this.{suffix}")


def _build_revision(values: Mapping[str, Any]) -> str:
    return " ".join(_hash_value(name, value) for name, value in values.items())


def _hash_value(name: str, value: Any) -> str:
    """Return a keyed digest, from which a secret cannot be guessed."""
    serialized_value = json.dumps([name, value], sort_keys=True, default=str)
    return salted_hmac("form revision", serialized_value, algorithm="sha256").hexdigest()[:12]
