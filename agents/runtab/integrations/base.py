"""The base class of integrations."""

from typing import ClassVar

from runtab.client import get_client


class Integration:
    """One named patch of the host. The Client creates at most one instance of each, which holds the patch's state.

    A patch is never removed, since another library may have wrapped it. So it checks `is_enabled` on every call.
    """

    name: ClassVar[str]  # its key in `config.INTEGRATION_PATHS`
    requires_tracker: ClassVar[bool] = False  # if True, it is installed only once a tracker is attached

    def __init__(self) -> None:
        self.is_enabled = False
        self._is_installed = False

    def enable(self) -> None:
        """Called by every `init` that does not disable this integration."""
        self.is_enabled = True
        if not self._is_installed and (get_client().transport or not self.requires_tracker):
            self._is_installed = True
            self.install()

    def install(self) -> None:
        """Apply the patch. Called once."""
        raise NotImplementedError

    def reset_after_fork(self) -> None:
        """Discard the state that belongs to the parent process. Called in a forked child."""
