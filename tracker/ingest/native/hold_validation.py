"""Validates and normalizes a hold request as ingest will its step, so that both match the same budgets and price."""

from ninja.errors import HttpError

from runtab.core.pricing.usage import normalize_usage_totals
from runtab.core.protocol import HoldRequest
from runtab.core.tags import decode_tags, format_tags
from tracker.accounts.key_binding import KeyBinding
from tracker.accounts.project_lock import ProjectState
from tracker.budgets.counters import get_budget_index
from tracker.ingest import cardinality
from tracker.ingest.pipeline import resolve_tags
from tracker.ledger.preprocessing import UNKNOWN_AGENT, normalize_call


def prepare_hold_request(project: ProjectState, binding: KeyBinding, request: HoldRequest) -> None:
    """Normalize `request` in place. Raises a 422 HttpError if it cannot be priced, or if its step would be rejected."""
    call = request["call"]
    if not call.get("usage") and "cost_usd" not in call:
        raise HttpError(422, "call: set `usage` to the call's maximum usage, or set `cost_usd`.")

    if request["output_cap"] and not call.get("usage"):
        raise HttpError(422, "output_cap: set `call.usage` to the call's maximum usage.")

    normalize_call(call)
    model = call.get("model") or call.get("request_model")
    request["agent"] = request["agent"] or UNKNOWN_AGENT
    if any(binding):
        _bind_request(request, binding)
    # Registering a new tag is a write, so a hold applies the limits on tags only if a budget depends on them.
    if request["tags"] and get_budget_index(project).tag_keys:
        request["tags"] = format_tags(decode_tags(resolve_tags(project, binding, request["tags"])))
    request["name"] = request["name"] or model
    if min_usage := request["least_usage"]:
        request["least_usage"] = normalize_usage_totals(min_usage)

    # A call must not be made if its step would be rejected for exceeding the daily limit on new names.
    name = request["name"] if request["kind"] == "tool" else model
    rejections = cardinality.register_names(project, {("agent", request["agent"]), (request["kind"], name or "")})
    if rejections:
        raise HttpError(422, next(iter(rejections.values())))


def _bind_request(request: HoldRequest, binding: KeyBinding) -> None:
    request["tags"] = binding.apply_tags(request["tags"])
    if binding.user:
        request["user"] = binding.user
        request["run_user"] = binding.user
    if binding.agent:
        request["agent"] = binding.agent
        request["run_agent"] = binding.agent
        request["enclosing_agents"] = []
