from django.urls import path

from tracker.accounts import views
from tracker.accounts.sso import views as sso_views

urlpatterns = [
    path("login", views.login_view, name="login"),
    path("logout", views.logout_view, name="logout"),
    path("sso/login", sso_views.sso_login, name="sso_login"),
    path("sso/callback", sso_views.sso_callback, name="sso_callback"),
    path("password", views.password_change, name="password_change"),
    path("projects/new", views.project_create, name="project_new"),
    path("welcome/<slug:token>", views.token_login, name="welcome"),
    path("join/<slug:token>", views.join_project, name="join"),
]
