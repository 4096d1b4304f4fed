"""The runtab server: a Django project."""

from pathlib import Path

_PACKAGE_DIR = Path(__file__).resolve().parent
# The templates, static files and examples are inside the package in a wheel, and next to it in a checkout.
ASSETS_DIR = _PACKAGE_DIR if (_PACKAGE_DIR / "templates").is_dir() else _PACKAGE_DIR.parent
