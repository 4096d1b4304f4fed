"""Groups error messages by template: the words that remain when ids, amounts and names are left out."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

WILDCARD = "*"
MAX_MESSAGE_LENGTH = 200  # the rest of a message is ignored
MAX_CLUSTERS = 50  # a message that matches none of this many has a template of its own
MIN_VARIANTS = 3  # two messages that differ in a word may have different causes, such as "refused" and "reset"

_STATUS_CODE = re.compile(r"(?i:^|\b(?:http|status|code|error)\W{1,3})([1-5]\d\d)\b|\b([1-5]\d\d) [A-Z]")
_TOKEN = re.compile(r"\w+://[^\s'\"]+|(?<!\w)'[^']*'|\"[^\"]*\"|[\w-]+(?:'\w+)?")
_WILDCARD_RUN = re.compile(r"\*(?:[\s.,/]*\*)+")


@dataclass(slots=True)
class _Cluster:
    status_codes: frozenset[str]
    common_words: frozenset[str]
    min_word_count: int  # of its messages
    variants: set[frozenset[str]] = field(default_factory=set)


def find_templates(messages: Iterable[str]) -> dict[str, str]:
    """Return the template of each message. A token with a digit is variable, unless it is an HTTP status code."""
    clusters: list[_Cluster] = []
    assignments = []
    for message in dict.fromkeys(messages):
        text = message[:MAX_MESSAGE_LENGTH]
        status_codes = frozenset(match[1] or match[2] for match in _STATUS_CODE.finditer(text))
        words = frozenset(token for token in _TOKEN.findall(text) if not any(map(str.isdigit, token)))
        cluster = _find_cluster(clusters, status_codes, words)
        if cluster is None:
            cluster = _Cluster(status_codes, words, len(words))
            if len(clusters) < MAX_CLUSTERS:
                clusters.append(cluster)
        cluster.common_words &= words
        cluster.min_word_count = min(cluster.min_word_count, len(words))
        cluster.variants.add(words)
        assignments.append((message, words, cluster))
    return {
        message: _build_template(
            message, cluster.status_codes | (cluster.common_words if len(cluster.variants) >= MIN_VARIANTS else words)
        )
        for message, words, cluster in assignments
    }


def _find_cluster(clusters: list[_Cluster], status_codes: frozenset[str], words: frozenset[str]) -> _Cluster | None:
    """Return the cluster with the most words in common, if they are half of `words` or of its shortest message."""
    candidates = [
        cluster
        for cluster in clusters
        if cluster.status_codes == status_codes
        and 2 * len(cluster.common_words & words) >= max(1, min(cluster.min_word_count, len(words)))
    ]
    return max(candidates, key=lambda cluster: len(cluster.common_words & words), default=None)


def _build_template(message: str, constant_tokens: frozenset[str]) -> str:
    text = _TOKEN.sub(lambda token: token[0] if token[0] in constant_tokens else WILDCARD, message[:MAX_MESSAGE_LENGTH])
    return _WILDCARD_RUN.sub(WILDCARD, text)
