"""The root URL configuration."""

from django.contrib.auth.decorators import login_not_required
from django.urls import URLPattern, include, path

from tracker.server.api import api

api_urls = api.urls
for pattern in api_urls[0]:
    assert isinstance(pattern, URLPattern)
    login_not_required(pattern.callback)  # the API authenticates by key, and its docs page is public

urlpatterns = [
    path("api/v1/", api_urls),
    path("", include("tracker.ingest.otlp.urls")),
    path("", include("tracker.accounts.urls")),
    path("", include("tracker.operations.urls")),
    path("", include("tracker.dashboard.urls")),
]
