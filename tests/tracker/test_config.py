import pytest

from tests.support.settings import load_settings
from tests.support.tracker import Tracker

OIDC_ENV = {
    "RUNTAB_OIDC_ISSUER": "https://id.example.com",
    "RUNTAB_OIDC_CLIENT_ID": "runtab",
    "RUNTAB_OIDC_CLIENT_SECRET": "hunter2",
}


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("RUNTAB_PUBLIC_URL", "runtab.example.com", "must begin with https:// or http://"),
        ("RUNTAB_PUBLIC_URL", "https://example.com/runtab", "only a scheme, host and port"),
        ("RUNTAB_DATABASE_URL", "mysql://me:hunter2@db/runtab", "must begin with postgres://"),
        ("RUNTAB_DATABASE_URL", "postgres://me:hunter2/x@db/runtab", "percent-encode"),
        ("RUNTAB_DATABASE_URL", "postgres://me:hunter2@db", "must name a database"),
        ("RUNTAB_REDIS_URL", "localhost:6379", "must begin with redis://"),
        ("RUNTAB_SECRET_KEY", "hunter2", "at least 32 characters"),
        ("RUNTAB_PROXY_COUNT", "-1", "whole number"),
        ("RUNTAB_PASSWORD_LOGIN", "off", "only with single sign-on"),
        ("RUNTAB_DATA_DIR", __file__, "cannot create its data directory"),
    ],
)
def test_invalid_variable_is_named_without_its_value(monkeypatch, name, value, reason):
    with pytest.raises(SystemExit, match=reason) as exit_info:
        load_settings(monkeypatch, **{name: value})
    assert name in str(exit_info.value)
    assert "hunter2" not in str(exit_info.value)


def test_serve_prints_one_line_for_an_invalid_variable(tmp_path):
    install = Tracker(tmp_path, RUNTAB_SECRET_KEY="short")
    result = install.run_command("serve", "--port", install.port, check=False)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert "RUNTAB_SECRET_KEY" in result.stderr


def test_two_installs_share_no_secret_key_or_cookie_name(monkeypatch, tmp_path):
    first, second, first_reloaded = (load_settings(monkeypatch, RUNTAB_DATA_DIR=tmp_path / name) for name in "aba")
    for name in ("SECRET_KEY", "SESSION_COOKIE_NAME", "CSRF_COOKIE_NAME"):
        assert first[name] == first_reloaded[name] != second[name]


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("RUNTAB_OIDC_ISSUER", "", "also needs"),
        ("RUNTAB_OIDC_ISSUER", "id.example.com", "must begin with https://"),
        ("RUNTAB_OIDC_ISSUER", "http://id.example.com", "unless its host is localhost"),
        ("RUNTAB_OIDC_CLIENT_SECRET", " ", "also needs"),
        ("RUNTAB_OIDC_ROLES", "ops=admin", "group:NAME=ROLE"),
        ("RUNTAB_OIDC_ROLES", "group:ops=owner", "admin or viewer"),
        ("RUNTAB_OIDC_ROLES", "group:ops=admin, staff=viewer", "group:NAME=ROLE"),
        ("RUNTAB_OIDC_ROLES", "domain:*.example.com=viewer", "a whole name"),
        ("RUNTAB_PASSWORD_LOGIN", "never", "on or off"),
    ],
)
def test_invalid_sso_variable_is_named(monkeypatch, name, value, reason):
    with pytest.raises(SystemExit, match=reason) as exit_info:
        load_settings(monkeypatch, **OIDC_ENV | {name: value})
    assert name in str(exit_info.value)


@pytest.mark.parametrize("suffix", ["", "/", "/.well-known/openid-configuration"])
def test_issuer_is_normalized(monkeypatch, suffix):
    oidc = load_settings(monkeypatch, **OIDC_ENV | {"RUNTAB_OIDC_ISSUER": f"https://ID.example.com/Co{suffix}"})["OIDC"]
    assert oidc.issuer == "https://id.example.com/Co"
    assert "hunter2" not in repr(oidc)


def test_https_implies_one_proxy(monkeypatch):
    assert load_settings(monkeypatch)["PROXY_COUNT"] == 0
    assert load_settings(monkeypatch, RUNTAB_PUBLIC_URL="https://runtab.example.com")["PROXY_COUNT"] == 1
    assert load_settings(monkeypatch, RUNTAB_PROXY_COUNT=2)["PROXY_COUNT"] == 2
