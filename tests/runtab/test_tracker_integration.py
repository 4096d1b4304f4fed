import pytest

import runtab


def test_error_message_is_stored_up_to_500_characters(tracker):
    message = "0123456789" * 200
    runtab.init(tracker.agent_env["RUNTAB_URL"], tracker.agent_env["RUNTAB_API_KEY"])
    with pytest.raises(ValueError, match=message), runtab.run("bot") as run:
        raise ValueError(message)
    assert runtab.flush(60) == 0
    [step] = tracker.get(f"/runs/{run.id}")["steps"]
    assert step["error_message"] == message[:500]
