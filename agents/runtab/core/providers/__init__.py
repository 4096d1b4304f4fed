"""Parsers for the providers' wire formats, independent of any client library.

Start at `endpoints`, which maps a request's method and URL path to a `WireFormat`. Each format's module defines
`parse_request`, which returns a `ModelRequest`; a `ResponseParser`, which builds a `ModelResponse`; and
`parse_usage`, which reads the format's usage object. To add a format, write that module and list it in `endpoints`.
"""
