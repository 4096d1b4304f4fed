import json

SCRIPT = """
import json
from joblib import Parallel, delayed
import runtab

def call_model():
    try:
        with runtab.model_call("any", input_tokens=100, max_output_tokens=0) as call:
            call.record(input_tokens=100, output_tokens=0)
    except runtab.BudgetExceeded:
        return 0
    return 1

runtab.init()
counts = {}
for name, backend in (("first", "loky"), ("reused", "loky"), ("threads", "threading")):
    with runtab.run(name, budget_tokens=600):
        counts[name] = sum(Parallel(2, backend=backend, batch_size=1)(delayed(call_model)() for _ in range(10)))
assert not any(Parallel(2)(delayed(lambda: runtab.current_run() is not None)() for _ in range(6)))
print(json.dumps(counts))
"""


def test_every_task_belongs_to_the_run_that_called_parallel(unattached_fake_tracker):
    result = unattached_fake_tracker.run_script(SCRIPT)
    assert result.stderr == ""
    assert json.loads(result.stdout) == {"first": 6, "reused": 6, "threads": 6}
    paid_agents = [step["agent"] for step in unattached_fake_tracker.get_ended_steps() if step.get("call")]
    assert sorted(paid_agents) == ["first"] * 6 + ["reused"] * 6 + ["threads"] * 6
