from pathlib import Path

import runtab
from runtab.client import get_client
from runtab.core import key_fingerprint


def spool_step(fake_tracker, api_key, url_suffix=""):
    """Leave one step named `api_key` in the spool of that key, and return the directory."""
    fake_tracker.routes["/steps"] = lambda _: (401, {})
    runtab.init(fake_tracker.url + url_suffix, api_key)
    directory = Path(get_client().config.project_directory)
    with runtab.run(api_key):
        pass
    runtab.init()
    fake_tracker.routes["/steps"] = fake_tracker.accept
    return directory


def set_project_keys(fake_tracker, *api_keys):
    fingerprints = [key_fingerprint.compute_from_key(api_key) for api_key in api_keys]
    fake_tracker.routes["/key-fingerprints"] = lambda _: (200, {"results": fingerprints})


def test_only_spools_of_the_same_project_and_tracker_are_sent(unattached_fake_tracker):
    fake_tracker = unattached_fake_tracker
    spool_step(fake_tracker, "rt_revoked")
    foreign_directories = [spool_step(fake_tracker, "rt_foreign"), spool_step(fake_tracker, "rt_copied", "/staging")]
    set_project_keys(fake_tracker, "rt_revoked", "rt_copied")
    fake_tracker.init()
    assert [step["name"] for step in fake_tracker.get_steps()] == ["rt_revoked"]
    assert {file.parent for file in fake_tracker.spool_directory.glob("*/*.jsonl")} == set(foreign_directories)


def test_spool_with_no_recorded_owner_is_reported_and_kept(unattached_fake_tracker, caplog):
    directory = spool_step(unattached_fake_tracker, "rt_old")
    (directory / "owner").unlink()
    unattached_fake_tracker.init()
    assert unattached_fake_tracker.get_steps() == []
    assert f"1 unsent step(s) of an unknown key in {directory}" in caplog.text
