"""The actions that the audit log records, and their categories. A new action needs no migration."""

from enum import StrEnum, auto


class Action(StrEnum):
    BUDGET_CREATED = auto()
    BUDGET_CHANGED = auto()
    BUDGET_DELETED = auto()
    GRANTED = auto()
    DENIED = auto()
    DECISION_UNDONE = auto()
    RUN_STOPPED = auto()
    AGENT_SUSPENDED = auto()
    AGENT_RESUMED = auto()
    LOOP_GUARD_CHANGED = auto()

    PRICE_SET = auto()
    PRICE_REMOVED = auto()
    HISTORY_REPRICED = auto()

    KEY_CREATED = auto()
    KEY_REVOKED = auto()
    PROVIDER_KEY_CHANGED = auto()

    MEMBER_ADDED = auto()
    MEMBER_ROLE_CHANGED = auto()
    MEMBER_REMOVED = auto()
    PASSWORD_CHANGED = auto()
    PASSWORD_RESET = auto()
    LOGIN_LINK_CREATED = auto()
    IDENTITY_LINKED = auto()

    CHANNEL_CREATED = auto()
    CHANNEL_CHANGED = auto()
    CHANNEL_DELETED = auto()

    PROJECT_CREATED = auto()
    PROJECT_CHANGED = auto()
    CONTENT_ERASED = auto()
    END_USER_ERASED = auto()


class Category(StrEnum):
    BUDGETS = auto()
    PRICES = auto()
    KEYS = auto()
    MEMBERS = auto()
    CHANNELS = auto()
    PROJECT = auto()


ACTIONS_BY_CATEGORY = {
    Category.BUDGETS: (
        Action.BUDGET_CREATED,
        Action.BUDGET_CHANGED,
        Action.BUDGET_DELETED,
        Action.GRANTED,
        Action.DENIED,
        Action.DECISION_UNDONE,
        Action.RUN_STOPPED,
        Action.AGENT_SUSPENDED,
        Action.AGENT_RESUMED,
        Action.LOOP_GUARD_CHANGED,
    ),
    Category.PRICES: (Action.PRICE_SET, Action.PRICE_REMOVED, Action.HISTORY_REPRICED),
    Category.KEYS: (Action.KEY_CREATED, Action.KEY_REVOKED, Action.PROVIDER_KEY_CHANGED),
    Category.MEMBERS: (
        Action.MEMBER_ADDED,
        Action.MEMBER_ROLE_CHANGED,
        Action.MEMBER_REMOVED,
        Action.PASSWORD_CHANGED,
        Action.PASSWORD_RESET,
        Action.LOGIN_LINK_CREATED,
        Action.IDENTITY_LINKED,
    ),
    Category.CHANNELS: (Action.CHANNEL_CREATED, Action.CHANNEL_CHANGED, Action.CHANNEL_DELETED),
    Category.PROJECT: (Action.PROJECT_CREATED, Action.PROJECT_CHANGED, Action.CONTENT_ERASED, Action.END_USER_ERASED),
}
