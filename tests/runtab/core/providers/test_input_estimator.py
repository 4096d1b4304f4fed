from runtab.core.providers.input_estimator import MAX_CACHE_ENTRIES, InputEstimator
from runtab.core.providers.messages import Message
from runtab.core.providers.request import ModelRequest

REPORTED_TOKENS = 1000


def build_request(text, **fields):
    return ModelRequest(model="model", messages=[Message("user", text)], **fields)


def test_prompt_cache_evicts_its_oldest_entry_past_the_limit():
    estimator = InputEstimator()
    for number in range(MAX_CACHE_ENTRIES + 1):
        estimator.record_prompt(estimator.estimate_input(build_request(str(number))), REPORTED_TOKENS)
    assert estimator.estimate_input(build_request("0")).max_tokens < REPORTED_TOKENS
    assert estimator.estimate_input(build_request("1")).max_tokens == REPORTED_TOKENS


def test_stored_conversation_cache_evicts_its_oldest_entry_past_the_limit():
    estimator = InputEstimator()
    for number in range(MAX_CACHE_ENTRIES + 1):
        estimator.record_stored_conversations({f"resp_{number}": REPORTED_TOKENS})
    evicted = estimator.estimate_input(build_request("Hi", stored_conversation_id="resp_0"))
    cached = estimator.estimate_input(build_request("Hi", stored_conversation_id="resp_1"))
    assert (evicted.has_hidden_input, cached.has_hidden_input) == (True, False)
    assert cached.max_tokens - evicted.max_tokens == REPORTED_TOKENS


def test_estimators_share_no_state():
    estimator = InputEstimator()
    estimator.record_prompt(estimator.estimate_input(build_request("Hi")), REPORTED_TOKENS)
    assert estimator.estimate_input(build_request("Hi")).max_tokens == REPORTED_TOKENS
    assert InputEstimator().estimate_input(build_request("Hi")).max_tokens < REPORTED_TOKENS
