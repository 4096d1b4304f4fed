import shutil
import subprocess
from pathlib import Path

import pytest
import requests
from django.test import Client

from tests.support.settings import load_settings

SERVER_DIRECTORY = Path(__file__).parents[3] / "support" / "identity_provider"


class IdentityProvider:
    """A real OpenID Connect server on loopback, at which runtab is a registered client."""

    def __init__(self, url, settings, monkeypatch):
        self.url = url
        self._settings = settings
        self._monkeypatch = monkeypatch

    def configure(self, public_url="http://127.0.0.1:8740", **env):
        """Register a client, and apply the settings that the three required variables and `env` give."""
        body = {"redirect_uris": [f"{public_url}/sso/callback"]}
        registration = requests.post(f"{self.url}/reg", json=body).json()
        required_env = {
            "RUNTAB_PUBLIC_URL": public_url,
            "RUNTAB_OIDC_ISSUER": self.url,
            "RUNTAB_OIDC_CLIENT_ID": registration["client_id"],
            "RUNTAB_OIDC_CLIENT_SECRET": registration["client_secret"],
        }
        with self._monkeypatch.context() as patch:
            values = load_settings(patch, **required_env | env)
        for name in ("PUBLIC_URL", "OIDC", "PASSWORD_LOGIN", "AUTHENTICATION_BACKENDS"):
            setattr(self._settings, name, values[name])

    def set_user(self, subject, **claims):
        requests.put(f"{self.url}/users/{subject}", json=claims).raise_for_status()

    def authorize(self, redirect, subject):
        """Submit the form that the response `redirect` leads to, and return the URL of runtab's callback.

        An empty `subject` denies access.
        """
        with requests.Session() as browser:
            form_url = browser.get(redirect.url).url
            resume_url = browser.post(form_url, {"subject": subject}, allow_redirects=False).headers["Location"]
            return browser.get(resume_url, allow_redirects=False).headers["Location"]

    def sign_in(self, subject, client=None, form_data=None, **claims):
        """Sign in as `subject` with `claims`, and return the callback's response. With `form_data`, start by POST."""
        client = client or Client()
        self.set_user(subject, **claims)
        redirect = client.get("/sso/login") if form_data is None else client.post("/sso/login", form_data)
        return client.get(self.authorize(redirect, subject))


@pytest.fixture(scope="session")
def identity_provider_url():
    if not (shutil.which("node") and (SERVER_DIRECTORY / "node_modules").exists()):
        pytest.skip("Node.js or the identity provider is not installed: make test-sqlite")
    with subprocess.Popen(
        ["node", SERVER_DIRECTORY / "server.js"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as server:
        yield f"http://127.0.0.1:{int(server.stdout.readline())}"


@pytest.fixture
def identity_provider(identity_provider_url, project, settings, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    provider = IdentityProvider(identity_provider_url, settings, monkeypatch)
    provider.configure()
    return provider
