from django.urls import path

from tracker.operations import views

urlpatterns = [
    path("healthz", views.health_check),
    path("metrics", views.prometheus_metrics, name="metrics"),
]
