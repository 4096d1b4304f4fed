from django.apps import AppConfig
from django.contrib.auth.signals import user_logged_in
from django.db.models.signals import post_migrate


class AccountsConfig(AppConfig):
    name = "tracker.accounts"

    def ready(self) -> None:
        from tracker.accounts import signals  # it imports models, which are not loaded before `ready`

        post_migrate.connect(signals.create_default_project, sender=self)
        user_logged_in.connect(signals.handle_login)
