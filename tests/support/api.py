"""An in-process client of the HTTP API."""

import json

from django.test import Client

from tracker.accounts.api_keys import create_key


class Api:
    """Calls `/api/v1` with a new key of `project`. Every method but `request` asserts success and returns the JSON."""

    def __init__(self, project, scope="admin"):
        self.project = project
        self.key = create_key(project, scope)
        self.client = Client(headers={"Authorization": f"Bearer {self.key}"})

    def request(self, method, path, body=None):
        return getattr(self.client, method)(f"/api/v1{path}", body, content_type="application/json")

    def get(self, path, **params):
        return _parse_successful_response(self.client.get(f"/api/v1{path}", params))

    def post(self, path, body=None):
        return _parse_successful_response(self.request("post", path, body))

    def patch(self, path, body):
        return _parse_successful_response(self.request("patch", path, body))

    def delete(self, path):
        return _parse_successful_response(self.request("delete", path))

    def send(self, *steps):
        """Post `steps`, and assert that all were accepted."""
        assert self.post("/steps", {"steps": list(steps)}) == {"accepted": len(steps), "rejected": []}

    def get_totals(self, **params):
        return self.get("/usage", **params)["totals"]

    def get_groups(self, by, field="cost_usd", **params):
        """Return `field` of each usage group, by the group's key."""
        return {group["key"]: group[field] for group in self.get("/usage", group_by=by, **params)["groups"]}


def _parse_successful_response(response):
    body = response.getvalue()  # it may be streamed
    assert response.status_code < 300, (response.status_code, body)
    return json.loads(body) if body else None
