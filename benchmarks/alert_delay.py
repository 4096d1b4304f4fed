"""Measures the latency from sending a step that exceeds a budget to the arrival of its alert."""

import random
import time
from typing import Any

from benchmarks.harness import BenchmarkContext, get_percentile_ms, print_results
from tests.support.receivers import HttpReceiver, SmtpReceiver
from tests.support.steps import make_step_with_cost

OVERRUN_COUNT = 40


def run_benchmark(context: BenchmarkContext) -> None:
    with context.start_tracker() as tracker:
        for channel_kind, delays_s in _measure_delays(tracker).items():
            for percentile in (50, 95):
                label = f"overrun to {channel_kind}, p{percentile} of {OVERRUN_COUNT} (ms)"
                print_results({label: get_percentile_ms(delays_s, percentile)})


def _measure_delays(tracker: Any) -> dict[str, list[float]]:
    """Return the delivery delay of each overrun in seconds, by kind of channel."""
    with HttpReceiver() as webhook, SmtpReceiver() as email:
        tracker.post("/budgets", {"period": "run", "limit_usd": "1"})
        channels = [
            tracker.post("/channels", body) for body in ({"kind": "webhook", "url": webhook.url}, email.channel)
        ]
        send_times = []
        for count in range(1, OVERRUN_COUNT + 1):
            time.sleep(random.uniform(0, 0.5))  # jitter, to avoid synchronizing with the workers' schedule
            send_times.append(time.monotonic())
            tracker.post("/steps", {"steps": [make_step_with_cost(2)]})
            webhook.wait(count)
            email.wait(count)
        for channel in channels:
            tracker.api.delete(f"/channels/{channel['id']}").raise_for_status()

    arrival_times = {"webhook": [request.received_at for request in webhook.requests], "email": email.times}
    return {
        channel_kind: [arrived_s - sent_s for sent_s, arrived_s in zip(send_times, times, strict=True)]
        for channel_kind, times in arrival_times.items()
    }
