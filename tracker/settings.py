"""Django settings, all from the environment. docs/deployment.md lists the variables."""

from datetime import timedelta
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path

from django.utils.csp import CSP

from tracker import ASSETS_DIR, config

DATA_DIR = config.get_data_directory()

PUBLIC_URL = config.get_public_url()
SECRET_KEY = config.get_secret_key()
DATABASES = {"default": config.get_database_settings()}
REDIS_URL = config.get_redis_url()  # only Celery connects to it, but every command reports an invalid one
PRICES_URL = config.get_prices_url()
WEBHOOK_ALLOW_HOSTS = config.get_webhook_allow_hosts()
PROXY_COUNT = config.get_proxy_count()
OIDC = config.get_oidc_settings()
PASSWORD_LOGIN = config.is_password_login_enabled()

INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "axes",
    "django_htmx",
    "ninja",
    "tracker",
    "tracker.submissions",
    "tracker.audit",
    "tracker.accounts",
    "tracker.prices",
    "tracker.columnar",
    "tracker.runs",
    "tracker.usage",
    "tracker.reconciliation",
    "tracker.savings",
    "tracker.budgets",
    "tracker.alerts",
    "tracker.statements",
    "tracker.ledger",
    "tracker.ingest",
    "tracker.operations",
    "tracker.dashboard",
]

# Only pages pass through this chain. API requests go to `tracker.server.api_handler` instead.
PAGE_MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "tracker.server.form_middleware.single_submission_middleware",
    "tracker.server.form_recovery.action_url_middleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "tracker.server.middleware.DatabaseOutageMiddleware",
    "tracker.server.form_recovery.LoginRequiredMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "django_htmx.middleware.HtmxMiddleware",
    "django.middleware.csp.ContentSecurityPolicyMiddleware",
    "axes.middleware.AxesMiddleware",
]
MIDDLEWARE = [
    "tracker.server.middleware.stale_connection_middleware",
    "tracker.server.middleware.api_fast_path_middleware",
    *PAGE_MIDDLEWARE,
]

ROOT_URLCONF = "tracker.urls"
WSGI_APPLICATION = "tracker.wsgi.application"
TIME_ZONE = "UTC"
USE_I18N = False

LOGIN_URL = LOGOUT_REDIRECT_URL = "/login"
LOGIN_REDIRECT_URL = "/"
AUTHENTICATION_BACKENDS = [
    "axes.backends.AxesStandaloneBackend",
    *(["django.contrib.auth.backends.ModelBackend"] if PASSWORD_LOGIN else []),
    "tracker.accounts.backends.PasswordlessBackend",
]
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator", "OPTIONS": {"min_length": 10}},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
    {"NAME": "django.contrib.auth.password_validation.NumericPasswordValidator"},
    {"NAME": "django.contrib.auth.password_validation.UserAttributeSimilarityValidator"},
]

# Never lock out by IP address alone: the users of one office have the same address.
AXES_LOCKOUT_PARAMETERS = [["username", "ip_address"]]
AXES_CLIENT_IP_CALLABLE = "tracker.accounts.lockout.get_client_address"
AXES_FAILURE_LIMIT = "tracker.accounts.lockout.get_failure_limit"
AXES_COOLOFF_TIME = timedelta(minutes=15)
AXES_RESET_COOL_OFF_ON_FAILURE_DURING_LOCKOUT = False
AXES_RESET_ON_SUCCESS = True
AXES_DISABLE_ACCESS_LOG = True
AXES_LOCKOUT_TEMPLATE = "accounts/locked.html"

# Browsers share a host's cookies between its ports, so each install has its own cookie names.
_install_id = sha256(f"{SECRET_KEY} {DATABASES['default']['NAME']}".encode()).hexdigest()[:8]
SESSION_COOKIE_NAME = f"runtab_session_{_install_id}"
CSRF_COOKIE_NAME = f"runtab_csrf_{_install_id}"
MESSAGE_STORAGE = "django.contrib.messages.storage.session.SessionStorage"

ALLOWED_HOSTS = ["*"]  # links are built from PUBLIC_URL, never from the Host header
CSRF_TRUSTED_ORIGINS = [PUBLIC_URL]
CSRF_FAILURE_VIEW = "tracker.server.form_recovery.handle_csrf_failure"
if PUBLIC_URL.startswith("https://"):
    SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
    SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = SECURE_SSL_REDIRECT = True
    SECURE_SSL_HOST = PUBLIC_URL.removeprefix("https://")
    SECURE_HSTS_SECONDS = 365 * 24 * 60 * 60
    # HSTS for subdomains, and preloading, would affect hosts that do not belong to the tracker.
    SILENCED_SYSTEM_CHECKS = ["security.W005", "security.W021"]

SECURE_CSP = {
    "default-src": [CSP.SELF],
    "style-src": [CSP.SELF, CSP.UNSAFE_INLINE],  # Plotly inserts a style element
    "img-src": [CSP.SELF, "data:"],
    "frame-ancestors": [CSP.NONE],
}

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [ASSETS_DIR / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
                "tracker.accounts.context_processors.sign_in_methods",
                "tracker.dashboard.context_processors.navigation",
            ]
        },
    }
]

_plotly_spec = find_spec("plotly")  # not imported: only the path of its plotly.js is needed
assert _plotly_spec
assert _plotly_spec.origin
STATIC_URL = "/static/"
STATICFILES_DIRS = [ASSETS_DIR / "static", ("plotly", Path(_plotly_spec.origin).parent / "package_data")]
WHITENOISE_USE_FINDERS = True

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(asctime)s %(levelname)s %(name)s: %(message)s"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {"django": {"handlers": [], "level": "ERROR"}, "axes": {"level": "ERROR"}},
}
