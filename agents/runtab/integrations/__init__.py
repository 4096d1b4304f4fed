"""Every patch of the host. `config.INTEGRATION_PATHS` registers them, and `init` can disable each."""
