"""The forms of the account pages."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django import forms
from django.conf import settings
from django.contrib.auth import forms as auth_forms
from django.contrib.auth.models import User
from django.http import QueryDict

from tracker.accounts import validators
from tracker.accounts.members import find_user

PASSWORD_HELP = "At least 10 characters, and not a common one."


@contextmanager
def catch_validation_error(form: forms.Form, field: str | None = None) -> Iterator[None]:
    """Suppress a ValidationError from the block, and add it to `form` as an error of `field`."""
    try:
        yield
    except forms.ValidationError as error:
        form.add_error(field, error)


def _set_password_help(password: forms.Field, confirmation: forms.Field) -> None:
    password.help_text = PASSWORD_HELP
    confirmation.label = f"{password.label} again"
    confirmation.help_text = ""


class LoginForm(auth_forms.AuthenticationForm):
    """Accepts the username in any letter case."""

    error_messages = {
        **auth_forms.AuthenticationForm.error_messages,
        "invalid_login": "The username or password is wrong.",
    }

    def clean_username(self) -> str:
        username = validators.normalize_username(self.cleaned_data["username"])
        user = find_user(username)
        return user.username if user else username

    def clean(self) -> dict[str, Any]:
        if not settings.PASSWORD_LOGIN:
            raise forms.ValidationError("Passwords are turned off. Use single sign-on.")
        return super().clean()


class OwnerForm(auth_forms.BaseUserCreationForm):  # type: ignore[type-arg]
    """Creates the first superuser."""

    def __init__(self, data: QueryDict | None) -> None:
        super().__init__(data, instance=User(is_superuser=True))
        self.fields["username"].help_text = "A name or an email address."
        _set_password_help(self.fields["password1"], self.fields["password2"])

    def clean_username(self) -> str:
        return validators.clean_username(self.cleaned_data["username"])


class ChoosePasswordForm(auth_forms.SetPasswordForm):  # type: ignore[type-arg]
    def __init__(self, user: User, data: QueryDict | None) -> None:
        super().__init__(user, data)
        _set_password_help(self.fields["new_password1"], self.fields["new_password2"])


class ChangePasswordForm(ChoosePasswordForm, auth_forms.PasswordChangeForm):
    pass


class NewProjectForm(forms.Form):
    name = forms.CharField(max_length=validators.MAX_LABEL_LENGTH, widget=forms.TextInput({"autofocus": True}))
