"""The OTLP/HTTP routes."""

from django.urls import re_path

from tracker.ingest.otlp.views import export_signal

# The trailing slash is optional here, because exporters treat a redirect as success. Langfuse's SDKs use the prefix.
urlpatterns = [re_path(r"^(?:api/public/otel/)?v1/(?P<signal>traces|logs|metrics)/?$", export_signal)]
