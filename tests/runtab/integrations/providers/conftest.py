from decimal import Decimal

import pytest

import runtab
from runtab.client import get_client
from runtab.core.pricing.price_list import PriceList
from runtab.testing import Provider
from runtab.tracing.model_call import ModelCall
from tests.support.providers import CLIENT_VARIANTS, create_openai_client


@pytest.fixture
def provider():
    with Provider() as running_provider:
        yield running_provider


@pytest.fixture
def client(provider):
    return create_openai_client(provider.url, max_retries=0)


@pytest.fixture
def without_tracker(monkeypatch):
    """Initialize the SDK with no tracker, and with no history of outputs or service tiers."""
    runtab.init()
    monkeypatch.setattr(get_client().budgets, "estimator", type(get_client().budgets.estimator)(None))


@pytest.fixture(params=CLIENT_VARIANTS)
def variant(request):
    return CLIENT_VARIANTS[request.param]


@pytest.fixture
def sum_cost_usd():
    """A function that prices the given steps from the catalog."""

    def sum_step_costs(*steps):
        prices = [PriceList().calculate_price(step["call"], step["start_us"]) for step in steps]
        return Decimal(sum(price.nanos for price in prices)).scaleb(-9)

    return sum_step_costs


@pytest.fixture
def estimates(monkeypatch):
    """The `UsageEstimate` of each sync call, in the order of admission."""
    recorded_estimates = []
    begin = ModelCall.begin

    def record_and_begin(model_call):
        recorded_estimates.append(model_call.estimate)
        begin(model_call)

    monkeypatch.setattr(ModelCall, "begin", record_and_begin)
    return recorded_estimates
