"""Reads the RUNTAB_* environment variables. An invalid value exits the process with a one-line message.

The supervisor and Celery beat use this module without loading Django.
"""

import os
import secrets
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, urlsplit

import platformdirs

from tracker.oidc_config import DISCOVERY_PATH, OidcSettings, parse_role_rules

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8740
MIN_SECRET_LENGTH = 32
POSTGRES_ENGINE = "tracker.db.postgres_backend"
SQLITE_FILE_NAME = "runtab.sqlite3"
PUBLIC_URL_FILE_NAME = "public-url"
NO_INSTALL_MESSAGE = "There is no install in {}. Set RUNTAB_DATA_DIR or RUNTAB_DATABASE_URL as for `serve`."

_OIDC_VARIABLES = ("RUNTAB_OIDC_ISSUER", "RUNTAB_OIDC_CLIENT_ID", "RUNTAB_OIDC_CLIENT_SECRET")
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_TRUE_VALUES = ("on", "true", "yes", "1")
_FALSE_VALUES = ("off", "false", "no", "0")

_SQLITE_PRAGMAS = (
    "PRAGMA journal_mode=WAL;"
    "PRAGMA secure_delete=ON;"  # every write can free a copy of data that is erased later
    "PRAGMA cache_spill=4000;"  # in pages: a batch's dirty pages stay in memory until the commit, and are written once
    "PRAGMA wal_autocheckpoint=8000;"  # in pages: below this size, only the `checkpoint` job checkpoints the WAL
    f"PRAGMA journal_size_limit={40 * 2**20}"  # truncates the WAL after an import or a long read has made it grow
)
# These detect an unreachable server in seconds. The operating system's defaults take many minutes.
_POSTGRES_TIMEOUTS = {"connect_timeout": 5, "keepalives_idle": 15, "keepalives_interval": 5, "keepalives_count": 3}


def get_data_directory() -> Path:
    """Return the directory of the SQLite database and the secret key, created with mode 0700 if it is missing."""
    directory = _get_data_path()
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"runtab cannot create its data directory (RUNTAB_DATA_DIR): {error}")
    if not os.access(directory, os.W_OK | os.X_OK):
        sys.exit(f"runtab cannot write to its data directory (RUNTAB_DATA_DIR): {directory}")
    return directory.resolve()


def check_install_exists() -> None:
    """Exit, without creating anything, if the database is a SQLite file that does not exist."""
    database_path = _get_data_path() / SQLITE_FILE_NAME
    if not (_get_variable("RUNTAB_DATABASE_URL") or os.path.exists(database_path)):
        sys.exit(NO_INSTALL_MESSAGE.format(database_path))


def save_public_url(url: str) -> None:
    (get_data_directory() / PUBLIC_URL_FILE_NAME).write_text(url)


def restore_public_url() -> None:
    """Unless RUNTAB_PUBLIC_URL is set, set it to the URL with which `serve` last started in this data directory."""
    if not _get_variable("RUNTAB_PUBLIC_URL"):
        with suppress(OSError):
            os.environ["RUNTAB_PUBLIC_URL"] = (_get_data_path() / PUBLIC_URL_FILE_NAME).read_text()


def get_public_url(host: str = DEFAULT_HOST, port: int = DEFAULT_PORT) -> str:
    """Return the tracker's origin, as browsers send it. The default is that of a server bound to `host` and `port`."""
    url = _parse_url("RUNTAB_PUBLIC_URL", "https", "http")
    if url is None:
        if host in ("0.0.0.0", "::"):
            host = DEFAULT_HOST
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    if not url.hostname or url.username or url.path.strip("/") or url.query or url.fragment:
        sys.exit("RUNTAB_PUBLIC_URL must be only a scheme, host and port, like https://runtab.example.com")
    return f"{url.scheme}://{url.netloc.lower()}".removesuffix(":443" if url.scheme == "https" else ":80")


def get_proxy_count() -> int:
    """Return the number of reverse proxies in front of the tracker. It serves no TLS, so HTTPS implies one."""
    raw_count = _get_variable("RUNTAB_PROXY_COUNT")
    if not raw_count:
        return 1 if get_public_url().startswith("https://") else 0
    if not raw_count.isdecimal():
        sys.exit(f"RUNTAB_PROXY_COUNT must be a whole number, got {raw_count!r}")
    return int(raw_count)


def get_oidc_settings() -> OidcSettings | None:
    """Return the settings of single sign-on, or None if it is off."""
    missing_names = [name for name in _OIDC_VARIABLES if not _get_variable(name)]
    if len(missing_names) == len(_OIDC_VARIABLES) and not _get_variable("RUNTAB_OIDC_ROLES"):
        return None
    url = _parse_url("RUNTAB_OIDC_ISSUER", "https", "http")
    if url is None or missing_names:
        sys.exit(f"Single sign-on also needs {' and '.join(missing_names)}")
    if not url.hostname or url.username or url.query or url.fragment:
        sys.exit("RUNTAB_OIDC_ISSUER must be only a scheme, host, port and path, like https://accounts.google.com")
    if url.scheme == "http" and url.hostname not in _LOOPBACK_HOSTS:
        sys.exit("RUNTAB_OIDC_ISSUER must begin with https://, unless its host is localhost")
    return OidcSettings(
        issuer=f"{url.scheme}://{url.netloc.lower()}{url.path}".rstrip("/").removesuffix(DISCOVERY_PATH),
        client_id=_get_variable("RUNTAB_OIDC_CLIENT_ID"),
        client_secret=_get_variable("RUNTAB_OIDC_CLIENT_SECRET"),
        role_rules=parse_role_rules(_get_variable("RUNTAB_OIDC_ROLES")),
        groups_claim=_get_variable("RUNTAB_OIDC_GROUPS_CLAIM") or OidcSettings.groups_claim,
        trust_emails=_parse_flag("RUNTAB_OIDC_TRUST_EMAILS", default=False),
    )


def is_password_login_enabled() -> bool:
    is_enabled = _parse_flag("RUNTAB_PASSWORD_LOGIN", default=True)
    if not (is_enabled or get_oidc_settings()):
        sys.exit(f"RUNTAB_PASSWORD_LOGIN can be off only with single sign-on. Set {', '.join(_OIDC_VARIABLES)}")
    return is_enabled


def get_redis_url() -> str:
    return _get_variable("RUNTAB_REDIS_URL") if _parse_url("RUNTAB_REDIS_URL", "redis", "rediss") else ""


def get_prices_url() -> str:
    """Return the URL that the price catalog is refreshed from: empty for none, or `default` for genai-prices' own."""
    return _get_variable("RUNTAB_PRICES_URL")


def get_webhook_allow_hosts() -> list[str]:
    return _get_variable("RUNTAB_WEBHOOK_ALLOW_HOSTS").replace(",", " ").split()


def get_secret_key() -> str:
    """Return RUNTAB_SECRET_KEY, or else the key that is stored in the data directory."""
    key = _get_variable("RUNTAB_SECRET_KEY")
    if 0 < len(key) < MIN_SECRET_LENGTH:
        sys.exit(
            f"RUNTAB_SECRET_KEY needs at least {MIN_SECRET_LENGTH} characters, got {len(key)}. "
            "Try: openssl rand -hex 32"
        )
    return key or _read_or_create_secret_key(get_data_directory() / "secret-key")


def get_database_settings() -> dict[str, Any]:
    """Return Django's settings for the PostgreSQL database at RUNTAB_DATABASE_URL, or else for the SQLite file."""
    url = _parse_url("RUNTAB_DATABASE_URL", "postgres", "postgresql")
    if url is None:
        return {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": get_data_directory() / SQLITE_FILE_NAME,
            "CONN_MAX_AGE": None,
            "OPTIONS": {"transaction_mode": "IMMEDIATE", "timeout": 20, "init_command": _SQLITE_PRAGMAS},
        }
    if not url.path.strip("/"):
        sys.exit("RUNTAB_DATABASE_URL must name a database, like postgres://USER:PASSWORD@HOST:5432/runtab")

    import dj_database_url  # it imports Django

    database = dj_database_url.parse(_get_variable("RUNTAB_DATABASE_URL"), engine=POSTGRES_ENGINE, conn_max_age=None)
    return {**database, "OPTIONS": _POSTGRES_TIMEOUTS | database.get("OPTIONS", {})}


def _get_variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _get_data_path() -> Path:
    return Path(os.environ.get("RUNTAB_DATA_DIR") or platformdirs.user_data_dir("runtab")).expanduser()


def _parse_flag(name: str, *, default: bool) -> bool:
    value = _get_variable(name).lower()
    if value and value not in (*_TRUE_VALUES, *_FALSE_VALUES):
        sys.exit(f"{name} must be on or off, got {value!r}")
    return value in _TRUE_VALUES if value else default


def _parse_url(name: str, *schemes: str) -> SplitResult | None:
    """Parse the variable `name`, or return None if it is empty. Errors omit the value, which may contain a password."""
    raw_url = _get_variable(name)
    if not raw_url:
        return None
    try:
        url = urlsplit(raw_url)
        _ = url.port  # raises if the port is invalid
    except ValueError:
        sys.exit(f"{name} is not a valid URL. Check its port, and percent-encode any / ? # [ ] in a password.")
    if url.scheme not in schemes:
        sys.exit(f"{name} must begin with {' or '.join(f'{scheme}://' for scheme in schemes)}")
    return url


def _read_or_create_secret_key(path: Path) -> str:
    """Hard-link a complete file to `path`, so that processes that start concurrently all read the same key."""
    if not path.exists():
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as temporary_file, suppress(FileExistsError):
            temporary_file.write(secrets.token_urlsafe(50))
            temporary_file.flush()
            os.fsync(temporary_file.fileno())
            os.link(temporary_file.name, path)
    return path.read_text()
