"""The failures of single sign-on. Each message is shown to the user, with the class's HTTP status."""


class SignInError(Exception):
    status = 400


class AccessDeniedError(SignInError):
    status = 403


class ProviderError(SignInError):
    """The identity provider is unreachable, or its response is invalid."""

    status = 502
