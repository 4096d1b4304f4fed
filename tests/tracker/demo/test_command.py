import re
import signal

import httpx2

from tests.support.services import wait_until
from tests.support.tracker import Tracker


def test_demo_runs_live_agents_and_deletes_its_data_on_exit(tmp_path):
    demo = Tracker(tmp_path, TMPDIR=str(tmp_path), RUNTAB_DATABASE_URL="postgres://127.0.0.1:1/never-touched")
    demo.spawn("demo", "runtab", "demo", "--port", demo.port)
    try:
        [link] = wait_until(lambda: re.findall(r"http\S+/welcome/\S+", demo.read_log("demo")), timeout_s=120)
        with httpx2.Client(base_url=demo.url, follow_redirects=True, trust_env=False) as browser:
            assert "sample" in browser.get(link).text.lower()
            wait_until(lambda: "research-bot" in browser.get("/p/1/alerts").text, timeout_s=90, every_s=0.5)
            wait_until(
                lambda: "support-bot" in browser.get("/p/1/runs?status=stopped").text.split("<tbody")[-1],
                timeout_s=90,
                every_s=0.5,
            )
        demo.processes["demo"].send_signal(signal.SIGINT)
        assert demo.processes["demo"].wait(60) == 0
    finally:
        demo.kill("demo")
    assert "Traceback" not in demo.read_log("demo")
    assert not [*tmp_path.glob("runtab-demo-*"), *tmp_path.glob("data")]
