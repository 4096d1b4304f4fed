"""Budget logic shared by the SDK and the tracker: which budgets cover a call, and whether a hold fits."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from runtab.core.money import to_nanos

if TYPE_CHECKING:
    from runtab.core.pricing.price_list import PriceList
    from runtab.core.protocol import Call

# Values of a budget's `agent` and `user` other than a name. Its `tag` is ALL, or `key:value` with a name or EACH.
ALL = ""  # one limit shared by all agents, or all end users
EACH = "*"  # a separate limit for each; after the start of an agent's name, for each agent with that prefix


class ScopedBudget(Protocol):
    """The attributes that determine which calls a budget covers.

    They are typed `object` because mypy does not resolve Django fields when it checks a type bound.
    """

    @property
    def id(self) -> object: ...
    @property
    def agent(self) -> object: ...
    @property
    def user(self) -> object: ...
    @property
    def tag(self) -> object: ...
    @property
    def overrides_id(self) -> object: ...
    @property
    def period(self) -> object: ...
    @property
    def unit(self) -> object: ...
    @property
    def sub_agents(self) -> object: ...
    @property
    def matches_prefix(self) -> object: ...


def has_prefix_pattern(agent: str) -> bool:
    """Return whether `agent` has the form `name-*`."""
    return agent != EACH and agent.endswith(EACH)


def matches_agent(budget: ScopedBudget, agent: str) -> bool:
    """Return whether the scope of `budget` includes the agent named `agent`."""
    if budget.matches_prefix:
        return agent.startswith(str(budget.agent).removesuffix(EACH))
    return budget.agent in (ALL, EACH, agent)


def split_tag(tag: str) -> tuple[str, str]:
    """Return the key and the value of a budget's `tag`. Both are empty if it has none."""
    key, _, value = tag.partition(":")
    return key, value


class BudgetIndex[BudgetT: ScopedBudget]:
    """Budgets indexed by agent, end user and tag. Pass normalized names, and "" for no end user."""

    def __init__(self, budgets: Iterable[BudgetT]) -> None:
        self._budgets = list(budgets)
        self._by_scope: dict[tuple[object, object, object], list[BudgetT]] = {}
        self._prefix_budgets = [budget for budget in self._budgets if budget.matches_prefix]
        for budget in self._budgets:
            if not budget.matches_prefix:
                self._by_scope.setdefault((budget.agent, budget.user, budget.tag), []).append(budget)
        self._agent_scopes = {budget.agent for budget in self._budgets}
        self._user_scopes = {budget.user for budget in self._budgets}
        self._tag_budgets = [budget for budget in self._budgets if budget.tag]
        self.tags = frozenset(str(budget.tag) for budget in self._tag_budgets)
        self.tag_keys = frozenset(split_tag(tag)[0] for tag in self.tags)
        self._user_budgets = [budget for budget in self._budgets if budget.user]
        self.has_user_budgets = bool(self._user_budgets)
        self.has_overrides = any(budget.overrides_id for budget in self._budgets)
        self.has_run_budgets = any(budget.period == "run" for budget in self._budgets)
        self.covers_sub_agent_runs = any(map(covers_sub_agent_runs, self._budgets))
        self.covers_sub_agents = self.covers_sub_agent_runs or any(map(_covers_sub_agents, self._budgets))

    def __bool__(self) -> bool:
        return bool(self._budgets)

    def find_covering(self, agent: str, user: str, tags: Mapping[str, str]) -> list[BudgetT]:
        """Return the budgets of any period whose scope includes `agent`, `user` and `tags`, even if overridden.

        Spend with no end user is outside every budget that is scoped to end users, and likewise for a tag's key.
        """
        agent_scopes = self._agent_scopes & {ALL, EACH, agent}
        user_scopes = self._user_scopes & ({ALL, EACH, user} if user else {ALL})
        tag_scopes = {ALL}
        for key in self.tag_keys:
            if value := tags.get(key):
                tag_scopes.update((f"{key}:{value}", f"{key}:{EACH}"))
        budgets = [
            budget
            for tag_scope in tag_scopes
            for agent_scope in agent_scopes
            for user_scope in user_scopes
            for budget in self._by_scope.get((agent_scope, user_scope, tag_scope), ())
        ]
        for budget in self._prefix_budgets:
            if budget.user in user_scopes and budget.tag in tag_scopes and matches_agent(budget, agent):
                budgets.append(budget)
        return budgets

    def find_applicable(self, agent: str, user: str, tags: Mapping[str, str]) -> list[BudgetT]:
        """Return the covering budgets, without those that another of them overrides."""
        budgets = self.find_covering(agent, user, tags)
        if not self.has_overrides:
            return budgets
        overridden_ids = {budget.overrides_id for budget in budgets}
        return [budget for budget in budgets if budget.id not in overridden_ids]

    def find_covering_sub_agents(self, agent: str, user: str, tags: Mapping[str, str]) -> list[BudgetT]:
        """Return the budgets under which `agent` is charged for the calls that its sub-agents make."""
        return list(filter(_covers_sub_agents, self.find_covering(agent, user, tags)))

    def find_for_run(
        self, run_agent: str, run_user: str, agents: Iterable[str], tags: Mapping[str, str]
    ) -> list[tuple[BudgetT, str]]:
        """Return each `run` budget that applies to the calls with `tags` that are made by or inside `agents`.

        Each comes with ALL if it covers `run_agent`, who started the run, and otherwise with the sub-agent it limits.
        """
        applicable = self.find_applicable(run_agent, run_user, tags)
        matches = [(budget, ALL) for budget in applicable if budget.period == "run"]
        for name in agents if self.covers_sub_agent_runs else ():
            matches += [
                (budget, name)
                for budget in self.find_applicable(name, run_user, tags)
                if covers_sub_agent_runs(budget) and not matches_agent(budget, run_agent)
            ]
        return matches

    def find_for_call(
        self,
        agent: str,
        user: str | None,
        tags: Mapping[str, str] | None,
        *,
        enclosing_agents: Sequence[str] | None,
        run_agent: str | None,
        run_user: str,
        uses_tokens: bool,
    ) -> list[tuple[BudgetT, str]]:
        """Return each budget that limits a call by `agent` for `user` with `tags`, with the agent that it charges.

        A `run` budget is matched as `find_for_run` describes. If `user`, `tags`, `enclosing_agents` or `run_agent` is
        None (unknown), every budget that could match on it is returned. Token budgets are omitted unless `uses_tokens`.
        """
        matches = []
        if user is None:
            matches += [(budget, agent) for budget in self._user_budgets]
            user = ""
        if tags is None:
            matches += [(budget, agent) for budget in self._tag_budgets]
            tags = {}
        matches += [(budget, agent) for budget in self.find_applicable(agent, user, tags) if budget.period != "run"]
        if enclosing_agents is None:
            matches += [(budget, ALL) for budget in self._budgets if _covers_sub_agents(budget)]
        for name in enclosing_agents or ():
            applicable = self.find_applicable(name, user, tags)
            matches += [(budget, name) for budget in applicable if _covers_sub_agents(budget)]
        if run_agent is None:
            matches += [(budget, ALL) for budget in self._budgets if budget.period == "run"]
        elif self.has_run_budgets:
            matches += self.find_for_run(run_agent, run_user, (agent, *(enclosing_agents or ())), tags)
        return [(budget, name) for budget, name in matches if uses_tokens or budget.unit == "usd"]


def covers_sub_agent_runs(budget: ScopedBudget) -> bool:
    """Return whether `budget` also limits its agent's part of a run that another agent started."""
    return bool(budget.sub_agents and budget.period == "run" and budget.agent not in (ALL, EACH))


def _covers_sub_agents(budget: ScopedBudget) -> bool:
    """A project's budget counts each call once under the call's own agent, and a `run` budget counts the whole run."""
    return bool(budget.sub_agents and budget.agent != ALL and budget.period != "run")


class HoldAmount(NamedTuple):
    """The size of a hold or a charge, in both budget units."""

    cost_nanos: int = 0
    tokens: int = 0

    def get_in_unit(self, unit: str) -> int:
        return self.cost_nanos if unit == "usd" else self.tokens


class PricedAmount(NamedTuple):
    amount: HoldAmount
    is_priced: bool  # if False, the cost is unknown and `amount.cost_nanos` is 0


class BudgetBalance(NamedTuple):
    """The state of one limit, in `unit`, relative to one call."""

    unit: str
    limit: int
    spent: int  # includes the holds that cannot end before the call does: of its ancestors, and its task's streams
    held: int  # by other calls
    can_pause: bool = False


class HoldDecision(NamedTuple):
    status: Literal["granted", "wait", "refused"]
    amount: HoldAmount
    blocking_index: int = -1  # of the balance that blocks the call or reduces its output, or -1
    output_tokens: int | None = None  # those in `amount`, if they were chosen to fit


def has_ample_room(balance: BudgetBalance, max_amount: HoldAmount) -> bool:
    """Return whether twice `max_amount` is free, so that `balance` can neither delay nor reduce the hold."""
    return balance.spent + balance.held + 2 * max_amount.get_in_unit(balance.unit) <= balance.limit


def evaluate_hold(max_amount: HoldAmount, min_amount: HoldAmount, balances: Sequence[BudgetBalance]) -> HoldDecision:
    """Decide whether a hold fits every one of `balances`.

    The hold is for `max_amount`, reduced to the unspent part of the tightest limit. It is `refused` if that is less
    than `min_amount`, and must `wait` if it fits only after other calls release their holds. A call that
    amounts to nothing in a balance's unit always fits it.
    """
    min_amount = HoldAmount(
        cost_nanos=min(min_amount.cost_nanos, max_amount.cost_nanos),
        tokens=min(min_amount.tokens, max_amount.tokens),
    )
    amount_by_unit = {"usd": max_amount.cost_nanos, "tokens": max_amount.tokens}
    for index, balance in enumerate(balances):
        unspent = max(0, balance.limit - balance.spent)
        if min_amount.get_in_unit(balance.unit) > unspent:
            return HoldDecision("refused", min_amount, index)
        amount_by_unit[balance.unit] = min(amount_by_unit[balance.unit], unspent)

    amount = HoldAmount(amount_by_unit["usd"], amount_by_unit["tokens"])
    for index, balance in enumerate(balances):
        if amount_by_unit[balance.unit] > max(0, balance.limit - balance.spent - balance.held):
            return HoldDecision("wait", amount, index)
    return HoldDecision("granted", amount)


def compute_hold_amount(call: Call, prices: PriceList | None, at_us: int) -> PricedAmount:
    """Return what `call`, whose usage totals are inclusive, is billed at time `at_us`.

    If `prices` is None, only an explicit `cost_usd` is counted as cost.
    """
    usage = call.get("usage", {})
    tokens = usage.get("input_tokens", 0) + usage.get("output_tokens", 0)
    if prices is None:
        return PricedAmount(HoldAmount(to_nanos(call.get("cost_usd", 0)), tokens), "cost_usd" in call)
    price = prices.calculate_price(call, at_us)
    return PricedAmount(HoldAmount(price.nanos, tokens), price.source != "unpriced")
