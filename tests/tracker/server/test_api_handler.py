import pytest

from tests.support.pages import sign_in_as


def test_api_requests_skip_the_page_middleware(api):
    response = api.client.get("/api/v1/usage")
    assert response.status_code == 200
    assert not hasattr(response.wsgi_request, "session")
    assert "Vary" not in response


@pytest.mark.parametrize("path", ["/api/v1/", "/api/v1/usage/", "/api/v2/usage", "/v1/profiles", "/healthz/"])
def test_unknown_api_path_gets_a_json_404_without_redirect(api, path):
    response = api.client.get(path)
    assert response.status_code == 404
    assert "no such endpoint" in response.json()["detail"]


def test_oversized_body_gets_a_json_413(api):
    response = api.request("post", "/keys", {"name": "x" * 3_000_000})
    assert response.status_code == 413
    assert response.json() == {"detail": "The body is too large."}


def test_api_docs_page_loads_only_local_files_under_the_csp(project, live_server, chromium):
    assert "default-src 'self'" in sign_in_as(project).get("/api/v1/docs")["Content-Security-Policy"]
    errors = []

    def record_console_error(message):
        if message.type == "error":
            errors.append(message.text)

    def block_external_request(route):
        errors.append(route.request.url)
        route.abort()

    page = chromium.new_page()
    page.on("console", record_console_error)
    page.route(lambda url: not url.startswith(live_server.url), block_external_request)
    page.goto(f"{live_server.url}/api/v1/docs")
    page.get_by_text("/api/v1/usage", exact=True).click()
    page.get_by_text("group_by").wait_for()
    assert not errors
