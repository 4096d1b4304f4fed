"""The authorization code flow, with PKCE. Authlib makes the requests, and validates the state, nonce and ID token.

Each request fetches the provider's metadata and keys again, so a rotated key or an outage leaves no stale state.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypedDict

from authlib.common.errors import AuthlibBaseError
from authlib.integrations.base_client.errors import MismatchingIssuerError
from authlib.integrations.django_client import DjangoIntegration, DjangoOAuth2App
from django.conf import settings
from django.http import HttpRequest
from joserfc.errors import JoseError

from tracker.accounts.sso.errors import AccessDeniedError, ProviderError, SignInError
from tracker.accounts.sso.profiles import Profile, has_required_claims, parse_profile
from tracker.oidc_config import CALLBACK_PATH, DISCOVERY_PATH, OidcSettings

TIMEOUT_S = 10
SCOPES = "openid email profile"
MAX_QUOTED_LENGTH = 300

_integration = DjangoIntegration("runtab")


class Intent(TypedDict):
    """Why a sign-in was started. The session keeps it until the provider redirects back."""

    next_url: str
    token_id: int | None  # the invitation or owner link that the user is accepting
    user_id: int | None  # the signed-in account that the user is connecting


def begin_sign_in(request: HttpRequest, oidc: OidcSettings, intent: Intent) -> str:
    """Store a new sign-in in the session, and return the provider's URL for it."""
    redirect_uri = settings.PUBLIC_URL + CALLBACK_PATH
    with _translate_errors(oidc):
        client = _create_client(oidc)
        # Some providers send groups only for this scope, and the others reject it.
        has_groups_scope = oidc.uses_groups and "groups" in client.server_metadata.get("scopes_supported", ())
        scope = f"{SCOPES} groups" if has_groups_scope else SCOPES
        authorization = client.create_authorization_url(redirect_uri, scope=scope)
    client.save_authorize_data(request, redirect_uri=redirect_uri, intent=intent, **authorization)
    return str(authorization["url"])


def find_intent(request: HttpRequest) -> Intent | None:
    """Return the intent of the sign-in that `request` completes, or None if this session has no such sign-in."""
    state_data = _integration.get_state_data(request.session, request.GET.get("state"))
    intent: Intent | None = state_data["intent"] if state_data else None
    return intent


def complete_sign_in(request: HttpRequest, oidc: OidcSettings) -> Profile:
    """Exchange the authorization code in `request` for the user's profile. Call `find_intent` first."""
    if error_code := request.GET.get("error"):
        reason = _describe_error(error_code, request.GET.get("error_description"))
        error_class = AccessDeniedError if error_code == "access_denied" else SignInError
        raise error_class(f"The identity provider did not sign you in: {reason}")
    with _translate_errors(oidc):
        client = _create_client(oidc)
        token = client.authorize_access_token(request)
        if "id_token" not in token:
            raise ProviderError("The identity provider returned no ID token. Its client needs the `openid` scope.")
        id_claims = token["userinfo"]
        needs_userinfo = "userinfo_endpoint" in client.server_metadata and not has_required_claims(id_claims, oidc)
        return parse_profile(id_claims, client.userinfo(token=token) if needs_userinfo else {}, oidc)


def _create_client(oidc: OidcSettings) -> DjangoOAuth2App:
    """Return a client that has loaded the provider's metadata."""
    client = DjangoOAuth2App(
        _integration,
        client_id=oidc.client_id,
        client_secret=oidc.client_secret,
        server_metadata_url=oidc.issuer + DISCOVERY_PATH,
        client_kwargs={"code_challenge_method": "S256", "default_timeout": TIMEOUT_S},
    )
    auth_methods = client.load_server_metadata().get("token_endpoint_auth_methods_supported")
    if auth_methods and "client_secret_basic" not in auth_methods:
        client.client_kwargs["token_endpoint_auth_method"] = "client_secret_post"
    return client


@contextmanager
def _translate_errors(oidc: OidcSettings) -> Iterator[None]:
    """Convert the errors of Authlib and requests to a `ProviderError` that names the setting to check."""
    try:
        yield
    except MismatchingIssuerError as error:
        raise ProviderError(
            f"The identity provider's metadata names another issuer than {oidc.issuer}. Check RUNTAB_OIDC_ISSUER."
        ) from error
    except (AuthlibBaseError, JoseError) as error:
        if error.error in ("invalid_client", "unauthorized_client"):
            raise ProviderError(
                "The identity provider rejected runtab's client. "
                "Check RUNTAB_OIDC_CLIENT_ID and RUNTAB_OIDC_CLIENT_SECRET."
            ) from error
        reason = _describe_error(error.error, error.description)
        raise ProviderError(f"The identity provider's response was not accepted: {reason}") from error
    # requests raises subclasses of OSError. Authlib raises the others for a document that lacks a required field.
    except (OSError, AttributeError, RuntimeError, ValueError) as error:
        raise ProviderError(
            f"The identity provider at {oidc.issuer} is unreachable, or gave no valid response. Try again in a moment. "
            "If this persists, check RUNTAB_OIDC_ISSUER. The tracker's log has the cause."
        ) from error


def _describe_error(code: str | None, description: str | None) -> str:
    return f"{code} ({description})"[:MAX_QUOTED_LENGTH] if description else str(code)[:MAX_QUOTED_LENGTH]
