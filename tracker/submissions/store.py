"""Claims a submission for one request among all processes, and stores that request's result.

A result can contain an API key, a login link or a session key. It is encrypted with a key that is derived from the
submitted form, which is not stored, so the database and `SECRET_KEY` together cannot decrypt it.
"""

import hashlib
import json
import time
from base64 import urlsafe_b64encode
from compression import zstd
from typing import Any

from cryptography.fernet import Fernet
from django.conf import settings
from django.http import HttpRequest
from django.utils.crypto import salted_hmac

from tracker.common.timestamps import SECOND_US, now_us
from tracker.db.transactions import write_transaction
from tracker.submissions.models import Submission

WAIT_TIMEOUT_US = 30 * SECOND_US  # from the first request's claim
POLL_INTERVAL_S = 0.05


class SubmissionStore:
    """The stored state of the submission in `request`.

    Django masks the CSRF token differently on every page, so two requests have the same URL and fields only if they
    are the same form of the same rendered page, with the same values.
    """

    def __init__(self, request: HttpRequest) -> None:
        serialized_form = _serialize_form(request)
        encryption_key = salted_hmac("submission key", serialized_form, algorithm="sha256").digest()
        self._cipher = Fernet(urlsafe_b64encode(encryption_key))
        self._digest = salted_hmac("submission digest", serialized_form, algorithm="sha256").hexdigest()
        self._row = Submission.objects.filter(digest=self._digest)

    def claim_or_wait(self) -> Submission | None:
        """Claim the submission and return None, or return the row of the request that has claimed it.

        That row has no result if the request has not finished within `WAIT_TIMEOUT_US`.
        """
        while True:
            submission = self._row.first()
            if submission is None:
                if self._try_claim():
                    return None
            elif submission.encrypted_result or now_us() - submission.created_us > WAIT_TIMEOUT_US:
                return submission
            else:
                time.sleep(POLL_INTERVAL_S)

    def save_result(self, result: object) -> None:
        """Store `result`, which must be serializable as JSON."""
        encrypted_result = self._cipher.encrypt(zstd.compress(json.dumps(result).encode())).decode()
        with write_transaction():
            self._row.update(encrypted_result=encrypted_result)

    def decrypt_result(self, submission: Submission) -> Any:
        return json.loads(zstd.decompress(self._cipher.decrypt(submission.encrypted_result)))

    def release_claim(self) -> None:
        """Let the next request with this submission run its view."""
        with write_transaction():
            self._row.delete()

    def _try_claim(self) -> bool:
        """Insert the row, and return whether it was missing. Rows that are older than any session are deleted."""
        current_us = now_us()
        with write_transaction():
            Submission.objects.filter(created_us__lt=current_us - settings.SESSION_COOKIE_AGE * SECOND_US).delete()
            _, is_created = Submission.objects.get_or_create(digest=self._digest, defaults={"created_us": current_us})
        return is_created


def _serialize_form(request: HttpRequest) -> str:
    """Return the URL, fields and files of `request`. Its body would not do, since a multipart boundary is random."""
    file_digests = []
    for field_name, files in request.FILES.lists():
        for file in files:
            digest = hashlib.sha256()
            for chunk in file.chunks():
                digest.update(chunk)
            file.seek(0)
            file_digests.append((field_name, digest.hexdigest()))
    return json.dumps([request.get_full_path(), sorted(request.POST.lists()), file_digests])
