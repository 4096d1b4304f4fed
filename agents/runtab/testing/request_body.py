"""Decodes the body of a request to the fake provider."""

import json
from email import policy
from email.parser import BytesParser
from typing import Any

from runtab.testing.script import JsonObject


def parse_request_body(content_type: str, body: bytes) -> JsonObject:
    """Return the fields of a JSON or multipart `body`. A multipart field is a string, and a file is its bytes."""
    if not content_type.startswith("multipart/"):
        document: JsonObject = json.loads(body or b"{}")
        return document
    form = BytesParser(policy=policy.HTTP).parsebytes(f"Content-Type: {content_type}\r\n\r\n".encode() + body)
    fields = {}
    for part in form.iter_parts():
        content: Any = part.get_payload(decode=True)
        name = str(part.get_param("name", header="content-disposition"))
        fields[name] = content if part.get_filename() else content.decode()
    return fields
