"""One version of the tracker's policy: which calls need a hold, which runs are stopped, and the project's prices."""

from collections.abc import Hashable
from time import time_ns
from typing import TYPE_CHECKING, NamedTuple

from runtab.core import budget_errors
from runtab.core.budget import EACH, BudgetIndex, split_tag
from runtab.core.model_limits import ModelLimits
from runtab.core.names import normalize_name
from runtab.core.tags import parse_tags
from runtab.errors import BudgetExceeded
from runtab.step_data import Scope

if TYPE_CHECKING:
    from runtab.core import protocol
    from runtab.core.pricing.price_list import PriceList


class BlockingBudget(NamedTuple):
    id: int
    agent: str
    user: str
    tag: str
    overrides_id: int | None
    period: str
    unit: str
    on_outage: protocol.OnOutage
    sub_agents: bool
    matches_prefix: bool

    def get_queue_key(self, scope: Scope) -> Hashable:
        """Return a value that is equal for the calls that share a partition of this budget with one in `scope`."""
        if self.period == "run":
            return self.id, scope.trace_id
        has_agent_partitions = self.agent == EACH or self.matches_prefix
        tag_value = scope.tags.get(split_tag(self.tag)[0]) if self.tag else None
        return self.id, scope.agent if has_agent_partitions else None, scope.user if self.user else None, tag_value


class Policy:
    def __init__(self, document: protocol.Policy | None = None, previous: Policy | None = None) -> None:
        """Index `document`, or create an empty policy. The price list of `previous` is reused if it is unchanged."""
        document = document or {"version": "", "budgets": [], "prices": [], "suspended_agents": [], "stopped_runs": {}}
        self.version = document["version"]
        self._stop_reasons = document["stopped_runs"]
        self._suspended_agents = frozenset(document["suspended_agents"])
        self.has_stops = bool(self._stop_reasons or self._suspended_agents)
        self._budgets = BudgetIndex(
            BlockingBudget(
                id=budget["id"],
                agent=budget["agent"],
                user=budget["user"],
                tag=budget.get("tag", ""),
                overrides_id=budget.get("overrides"),
                period=budget["period"],
                unit=budget["unit"],
                on_outage=budget["on_outage"],
                sub_agents=budget.get("sub_agents", False),
                matches_prefix=budget.get("matches_prefix", False),
            )
            for budget in document["budgets"]
        )
        self.has_budgets = bool(self._budgets)
        # Whether a process that continues a run must be told its enclosing agents, end user or tags.
        self.needs_run_context = (
            self._budgets.covers_sub_agents or self._budgets.has_user_budgets or bool(self._budgets.tag_keys)
        )
        self._bound_agent = document.get("bound_agent", "")
        self._bound_user = document.get("bound_user", "")
        self._bound_tags = parse_tags(document.get("bound_tags", ()))
        self.prices: LazyPriceList = LazyPriceList([*document["prices"], *document.get("discounts", ())])
        if previous and previous.prices.rules == self.prices.rules:
            self.prices = previous.prices

    def find_stop_error(self, scope: Scope) -> BudgetExceeded | None:
        """Return the error to raise if the run is stopped, or its agent or an enclosing one is suspended."""
        if reason := self._stop_reasons.get(scope.trace_id):
            return budget_errors.make_stop_error(reason)
        if self._bound_agent in self._suspended_agents:
            return budget_errors.make_stop_error("suspended", self._bound_agent)
        enclosing_scope = scope if self._suspended_agents else None
        while enclosing_scope:
            if normalize_name(enclosing_scope.agent) in self._suspended_agents:
                return budget_errors.make_stop_error("suspended", enclosing_scope.agent)
            enclosing_scope = enclosing_scope.parent
        return None

    def find_budgets(self, scope: Scope, uses_tokens: bool) -> list[BlockingBudget]:
        """Return the blocking budgets that may cover a call in `scope`."""
        if not self.has_budgets:
            return []
        tags = {**scope.tags, **self._bound_tags} if self._bound_tags else scope.tags
        matches = self._budgets.find_for_call(
            self._bound_agent or normalize_name(scope.agent),
            self._bound_user or normalize_name(scope.user) or (None if scope.is_joined else ""),
            None if scope.is_joined else tags,
            enclosing_agents=None if scope.is_joined else scope.enclosing_agents,
            # Only the tracker knows the end user and tags of a joined run, and which agent started it.
            run_agent=None if scope.is_joined else self._bound_agent or normalize_name(scope.root.agent),
            run_user=self._bound_user or normalize_name(scope.root.user or scope.user),
            uses_tokens=uses_tokens,
        )
        return [budget for budget, _ in matches]


class LazyPriceList:
    """A price list that is built only for a limit in code or an unlisted model, because that takes about a second."""

    def __init__(self, rules: list[protocol.PolicyPrice | protocol.PolicyDiscount]) -> None:
        self.rules = rules
        self.loaded: PriceList | None = None
        self._limits_by_model: dict[str, ModelLimits | None] = {}

    def load(self) -> None:
        from runtab.core.pricing.price_list import PriceList, Rule

        if self.loaded is None:
            price_list = PriceList(Rule(**rule) for rule in self.rules)
            price_list.get_quote({"model": "gpt-4o"}, 0)  # the first lookup loads the catalog
            self.loaded = price_list

    def find_model_limits(self, call: protocol.Call) -> ModelLimits | None:
        """Return the limits of the model that `call` is priced as, or else those that its context window implies."""
        from runtab.core.pricing.priced_model_limits import find_priced_model_limits

        quote = self.loaded and self.loaded.get_quote(call, time_ns() // 1000)
        if not quote:
            return None
        if quote.priced_as not in self._limits_by_model:
            self._limits_by_model[quote.priced_as] = find_priced_model_limits(quote.priced_as)
        return self._limits_by_model[quote.priced_as]
