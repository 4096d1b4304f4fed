"""The wire formats of the fake provider, one module per API.

Each module defines `PATH_PATTERN`, `parse_request(path, body)` and `build_response(exchange)`. If the API can stream,
it also defines `build_stream(exchange)`, and if it reports usage in headers, `build_headers(exchange)`.
"""
