"""Normalization of agent, model, tool and end-user names, shared so that the SDK and the tracker agree on them."""

MAX_NAME_LENGTH = 200
REPLAY_STEP_PREFIX = "Saved $"  # of the name of the step that stands for a series of replayed calls


def normalize_name(text: str | None, max_length: int = MAX_NAME_LENGTH) -> str:
    """Return `text` as the tracker stores it: truncated to `max_length`, stripped, and valid in both databases.

    NUL characters and lone surrogates are replaced rather than rejected, so that the step is still billed.
    """
    if not text:
        return ""
    name = text[:max_length]
    if not name.isprintable():
        name = name.encode(errors="replace").decode().replace("\0", "\ufffd")
    return name.strip()
