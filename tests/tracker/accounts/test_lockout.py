import pytest

from tests.support.accounts import create_member, log_in
from tracker.accounts import lockout


@pytest.mark.parametrize(
    ("proxy_count", "forwarded_for", "expected_address"),
    [
        (0, "192.0.2.1", "127.0.0.1"),
        (1, "", "127.0.0.1"),
        (1, "192.0.2.1", "192.0.2.1"),
        (1, "192.0.2.99, 192.0.2.1", "192.0.2.1"),
        (2, "192.0.2.99, 192.0.2.1,10.0.0.1", "192.0.2.1"),
        (3, "192.0.2.1", "192.0.2.1"),
        (1, "192.0.2.1:5000", "192.0.2.1"),
        (1, "::ffff:192.0.2.1", "192.0.2.1"),
        (1, "[2001:db8::7]:5000", "2001:db8::"),
        (1, "unknown", "127.0.0.1"),
    ],
)
def test_client_address_is_the_one_that_the_outermost_proxy_saw(
    rf, settings, proxy_count, forwarded_for, expected_address
):
    settings.PROXY_COUNT = proxy_count
    assert lockout.get_client_address(rf.get("/", headers={"X-Forwarded-For": forwarded_for})) == expected_address


def test_lockout_behind_a_proxy_is_per_address_up_to_a_total(project, settings, monkeypatch):
    def log_in_from(address, *password):
        return log_in("Ann", *password, headers={"X-Forwarded-For": address}).status_code

    settings.PROXY_COUNT = 1
    monkeypatch.setattr(lockout, "MAX_FAILURES_PER_USERNAME", 7)
    create_member(project, "ann")
    for _ in range(5):
        log_in_from("192.0.2.1", "wrong")
    assert log_in_from("192.0.2.1") == log_in_from("192.0.2.2, 192.0.2.1") == 429
    assert log_in_from("192.0.2.2") == 302

    log_in_from("192.0.2.3", "wrong")
    log_in_from("192.0.2.4", "wrong")
    assert log_in_from("192.0.2.5") == 429
