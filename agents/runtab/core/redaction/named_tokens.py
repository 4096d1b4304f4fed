"""The general rule: a secret-like name, closely followed by a high-entropy token, in any syntax.

The text after a name is read as a few words with any punctuation between them. A token is the name's *value* if only
connecting words such as `str`, `value` or `is` precede it, and is then masked in any format. After other words it is
masked only if it does not look like an id or a hash, or if an operator *states* it, as in "the token for staging is".
The work for each name is bounded, so masking takes linear time.
"""

import re
from collections.abc import Iterator
from enum import Enum, auto
from functools import lru_cache

from runtab.core.redaction import entropy
from runtab.core.redaction.patterns import MASK, NAME_SUFFIX_LENGTH, NON_SECRET_TOKEN_NAME
from runtab.core.redaction.rust_regex import compile_prefilter

MAX_WORDS = 10  # examined after a name
MAX_UNRELATED_WORDS = 3  # after more, a token is masked only if an operator states it
MAX_DISTANCE = 160  # in characters, from the end of a name to the end of the examined text
MIN_LENGTH_AFTER_KEY = 24  # "key" alone mostly names things that are not secret
_MAX_QUALIFIER_LENGTH = 16

# Types, authentication schemes, and the words of assignments.
_CONNECTORS = (
    "value values val default data is was be to as or now set by new const str string bytes secretstr optional none "
    "null final static b f r u text type hidden api key keys base bearer basic token secret password access"
)
# After a name, these show that a token describes the secret and is not the secret.
_METADATA_WORDS = (
    "id ids uuid hash hashed digest sha checksum fingerprint commit arn url uri endpoint path file name ref version"
)
# Before an operator, these show that it states the id of something else, as in "token expired for request: ...".
_IDENTIFIED_WORDS = "request trace span run job task order message transaction event ticket build revision owner tenant"
# Before "key", these name a key that is not secret.
_NON_SECRET_KEY_QUALIFIERS = (
    "public pub publishable host cache idempotency dedup dedupe primary foreign unique composite partition sort range "
    "row hash shard routing object file bucket s3 index lookup item issue project group message event task job lock "
    "record entity resource parent thread trace run request evaluated start next"
)
_CONNECTOR_SET = frozenset(_CONNECTORS.split())
_METADATA_SET = frozenset(_METADATA_WORDS.split())
_IDENTIFIED_SET = frozenset(_IDENTIFIED_WORDS.split()) | _METADATA_SET
_NON_SECRET_KEY_QUALIFIER_SET = frozenset(_NON_SECRET_KEY_QUALIFIERS.split())
_COPULAS = ("is", "was")
_POSSESSIVES = ("my", "your", "our")  # before "key", these name a secret
_PASSWORD_STEMS = ("pass", "pw", "psk", "salt", "pepper", "identified")

_UNAMBIGUOUS_KEYWORD = "pass(?:words?|wd|phrase|code)|secrets?|token|credentials?|authorization|identified by"
# The names of session cookies. In an agent's content, `session_id` and `sessionId` identify a conversation.
_SESSION_COOKIE = "sess(?:ion)?id|SESS(?:ION)?ID"
_SHORT_KEYWORD = "pass|pwd?|pat|psk|salt|pepper|auth|keys?|creds?"  # parts of other words too, so they must be whole
# These can precede a short keyword with no separator, as in `dbpass`.
_SECRET_QUALIFIERS = ("api", "app", "auth", "access", "secret", "private", "master", "license", "db", "require")
_AFTER_QUALIFIER = "|".join(f"(?<={qualifier})" for qualifier in _SECRET_QUALIFIERS)
_WORD_START = rf"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z])|(?<=\\[nrt])|(?i:{_AFTER_QUALIFIER}))"
_NAME = re.compile(
    rf"(?P<keyword>(?i:{_UNAMBIGUOUS_KEYWORD})|{_SESSION_COOKIE}|{_WORD_START}(?P<short>(?i:{_SHORT_KEYWORD})))"
    r"(?![a-z]|(?<=[A-Z])[A-Z])(?P<suffix>[\w-]{0,30}+(?:\.value)?+)(?![\w/@-]|\.[a-z])",
    re.ASCII,
)
_QUALIFIER = re.compile(r"(?P<word>[A-Z]?[a-z0-9]+|[A-Z0-9]+)(?P<joiner>[ _.-]?)\Z")
_NAME_PART = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_TOKEN_CHAR = r"[A-Za-z0-9!#$%*+./?@^_~-]"
_TOKEN = rf"{_TOKEN_CHAR}++(?:=++(?![\w\"']|\\++[\"'])|==?(?=\\*+[\"'](?![\w])))?"
_WORD = re.compile(
    rf"(?P<separator>(?:\\++[nrt]?|[#*+.?-]++(?!{_TOKEN_CHAR})|(?!{re.escape(MASK)})[^\w!#$%*+./?@^~-])*+)"
    rf"(?P<word>{re.escape(MASK)}|{_TOKEN})(?=(?P<assignment>[\\\"' ]{{0,8}}+[:=]))?",
    re.ASCII,
)
_WHOLE_TOKEN = re.compile(_TOKEN, re.ASCII)
_QUOTED_TOKEN = re.compile(r"""[^\s"'\\]{1,256}+(?=\\*+["'])""")
_NEWLINE = re.compile(r"\n|\\n")
_FIELD_BOUNDARY = re.compile(r"[,;&\n]|\\n")
# In `user=...`, a word is the name of another field.
_STATING_OPERATOR = re.compile(r"""^[\\"')\]*]*+(?::| +=| +\\*+["']\Z)""")
_OPENING_QUOTE = re.compile(r"""\\*+["']""")
_END_OF_CONTEXT = re.compile(r"\}|\. |(?<!:)\n\s*\n|(?<![:\\])\\+n\\+n")  # a blank line after a colon is not one

_GAP = r"(?:[^A-Za-z0-9}]|\\[nrt])+"  # JSON escapes whitespace with letters
_FIELD = r"(?:[^,}.\\\n]|\.[^ ,}\\\n]|\\+[^n\\])*"  # up to the end of a line, a sentence, a field or an object
_LINE_BREAK = r"(?::(?:\n|\\+n))?(?:\n|\\+n)"
# The rest of a name, and the text in which its token may start: the next field, and one more item or line.
_NEARBY = rf"(?:[A-Z0-9_-][A-Za-z0-9_-]*)?{_GAP}{_FIELD}(?:(?:{_LINE_BREAK}|[\[(]{_FIELD},){_FIELD})?"
_RANDOM_FRAGMENT = (
    "(?:[A-Za-z][0-9]+[A-Za-z!#$%*@^]|[0-9][A-Za-z]+[0-9]|[!#$%*@^][0-9][A-Za-z]"
    "|[a-z][A-Z][a-z]{0,2}[A-Z][a-z]{0,2}[A-Z])"
)
# Only the last letters of the long keywords, which need fewer states.
_PASSWORD_END = "pass|sswords?|sswd|phrase|sscode|pwd?|psk|salt|epper|d by"
_NAME_END = (
    rf"(?:(?i-u:{_PASSWORD_END}|secrets?|token|creds?|ntials?|auth|rization|[a-z_. -]keys?|pat)|KEY|{_SESSION_COOKIE})"
)
# The rule is applied only where this matches, in plain text or in its JSON encoding. It is separate from the other
# prefilters and counts no words, since the engine becomes ten times slower once its states outgrow its cache. After a
# change, time it on a few megabytes of source code.
PREFILTER = "|".join(
    (
        rf"{_NAME_END}{_NEARBY}{_RANDOM_FRAGMENT}",
        rf"{_NAME_END}{_GAP}[A-Za-z]*(?i-u:[b-df-hj-np-tv-xz]{{5}})",
        rf"(?i-u:{_PASSWORD_END}){_GAP}(?:(?i-u:value|str|is){_GAP})?"
        r"[A-Za-z0-9]*(?:[A-Za-z][!#$%*@]?[0-9]|[0-9][A-Za-z])",
        rf"(?i-u:key){_GAP}[A-Za-z0-9]*(?:[A-Z][0-9]|[0-9][A-Z])",
    )
)
# Matches the keyword of every name. The shortest occur by chance, so they must also start a word.
KEYWORD_PREFILTER = (
    rf"(?:(?i-u:{_UNAMBIGUOUS_KEYWORD}|pass|salt|pepper|auth|keys?|creds?)|{_SESSION_COOKIE}"
    rf"|(?:P|(?:^|[^a-z]|\\[a-z]|\\u....|(?i-u:{'|'.join(_SECRET_QUALIFIERS)}))p)(?i-u:wd?|at|sk))"
)
_KEYWORD_STEM = re.compile(b"pass|pw|pat|psk|pepper|salt|sess|secret|token|cred|auth|key|identified")


class _NameKind(Enum):
    PASSWORD = auto()  # its value may be chosen by a person
    SECRET = auto()
    AMBIGUOUS = auto()  # a common word, such as "pass", unless something is assigned to it
    BARE_KEY = auto()


def mask_named_tokens(text: str) -> str:
    """Replace each high-entropy token that closely follows a secret-like name with `MASK`."""
    parts: list[str] = []
    copied_until = 0
    may_match = compile_prefilter(PREFILTER)
    for name in _find_names(text):
        context = text[max(0, name.start() - _MAX_QUALIFIER_LENGTH) : name.end() + MAX_DISTANCE]
        if name.start() >= copied_until and may_match(context) and (span := _find_token(name)):
            parts += (text[copied_until : span[0]], MASK)
            copied_until = span[1]
    return "".join((*parts, text[copied_until:]))


@lru_cache(maxsize=1024)
def has_secret_like_name(label: str) -> bool:
    return any(_find_names(label))


def _find_names(text: str) -> Iterator[re.Match[str]]:
    """Search a lowercase copy with the same offsets, which is many times faster than a case-insensitive search."""
    for stem in _KEYWORD_STEM.finditer(text.encode("ascii", "replace").lower()):
        if name := _NAME.match(text, stem.start()):
            yield name


def _classify_name(name: re.Match[str]) -> _NameKind | None:
    """Return None if the text around the keyword shows that it names no secret."""
    keyword = name["keyword"].lower()
    prefix = name.string[max(0, name.start() - NAME_SUFFIX_LENGTH) : name.start()]
    if keyword == "token" and NON_SECRET_TOKEN_NAME.search(prefix + keyword):
        return None
    kind = _NameKind.PASSWORD if keyword.startswith(_PASSWORD_STEMS) else _NameKind.SECRET
    if not name["short"]:
        return kind
    qualifier = _QUALIFIER.search(prefix[-_MAX_QUALIFIER_LENGTH:])
    is_compound = qualifier is not None and qualifier["joiner"] != " "
    if keyword.startswith("key"):
        qualifier_word = qualifier["word"].lower() if qualifier else ""
        if qualifier_word in _NON_SECRET_KEY_QUALIFIER_SET:
            return None
        is_secret_key = is_compound or qualifier_word in (*_SECRET_QUALIFIERS, *_POSSESSIVES) or name[0] == "KEY"
        return _NameKind.SECRET if is_secret_key else _NameKind.BARE_KEY
    return kind if is_compound else _NameKind.AMBIGUOUS


def _find_token(name: re.Match[str]) -> tuple[int, int] | None:
    """Return the span of the secret that follows `name`, if there is one."""
    text = name.string
    suffix_words = _split_name(name["suffix"])
    kind = None if suffix_words & _METADATA_SET else _classify_name(name)
    if kind is None:
        return None
    is_variable = name[0].isupper()
    is_value = is_variable or suffix_words <= _CONNECTOR_SET  # whether the next token is the name's value
    is_assigned = is_stated = has_crossed_boundary = False
    can_state = kind in (_NameKind.PASSWORD, _NameKind.SECRET) and suffix_words.isdisjoint(_IDENTIFIED_SET)
    unrelated_count = 0
    position = name.end()
    for index in range(MAX_WORDS):
        match = _WORD.match(text, position, name.end() + MAX_DISTANCE)
        if match is None or _END_OF_CONTEXT.search(separator := match["separator"]):
            return None
        position = match.end()
        word = match["word"].rstrip(".")
        lowercase_word = word.lower()
        is_quoted = separator.endswith(("'", '"'))
        is_assigned = is_assigned or is_quoted or ":" in separator or "=" in separator
        if is_variable and not _NEWLINE.search(separator):
            is_assigned = True
        if is_quoted and " = " in separator and not has_crossed_boundary:
            is_value = True
        if can_state and not has_crossed_boundary:
            is_stated = is_stated or lowercase_word in _COPULAS or bool(_STATING_OPERATOR.search(separator))
        if _FIELD_BOUNDARY.search(separator):
            has_crossed_boundary = True
            is_value = is_value and is_assigned
        if word.startswith("//") or lowercase_word in _METADATA_SET:
            return None
        is_line_number = word.isdigit() and len(word) < 7 and _NEWLINE.search(separator)
        if lowercase_word in _CONNECTOR_SET or is_line_number:
            is_value = is_value or lowercase_word in ("value", "default", "string")
            continue
        if word == MASK:  # an earlier rule took a scheme or a type for the value, or masked the value itself
            if _FIELD_BOUNDARY.match(text[position : position + 20].lstrip("\"' ").replace('\\"', "")):
                return None
            is_value = bool(match["assignment"]) or name["keyword"].lower() == "authorization"
            is_stated = not is_quoted and bool(_OPENING_QUOTE.match(text, position))  # as after `SecretStr(`
            has_crossed_boundary = True
            continue
        if match["assignment"] and has_crossed_boundary and not entropy.is_high_entropy(word):
            return None  # the name of another field
        is_function = "." in word and text.startswith("(", position)
        is_explicit = is_quoted or is_variable
        is_secret = is_stated and entropy.is_high_entropy(word) and not entropy.is_prefixed_id(word)
        if not is_secret and unrelated_count <= MAX_UNRELATED_WORDS:
            is_secret = _is_secret(word, kind, is_value=is_value, is_explicit=is_explicit, is_assigned=is_assigned)
        if is_secret and not is_function:
            return _get_token_span(text, match.start("word"), is_quoted)
        unrelated_count += 1
        if word != match["word"] or (index and kind is _NameKind.BARE_KEY):
            return None
        is_value = is_stated = False
        can_state = can_state and _split_name(word).isdisjoint(_IDENTIFIED_SET)
    return None


def _split_name(name: str) -> set[str]:
    """Return the lowercase words of a snake_case or camelCase `name`."""
    return {word.lower() for word in _NAME_PART.findall(name)}


def _is_secret(token: str, kind: _NameKind, *, is_value: bool, is_explicit: bool, is_assigned: bool) -> bool:
    """`is_explicit` is true if `token` is quoted or its name is a variable, so that it is not a word of a sentence."""
    if is_value and (kind in (_NameKind.PASSWORD, _NameKind.SECRET) or (kind is _NameKind.AMBIGUOUS and is_assigned)):
        is_password = kind is _NameKind.PASSWORD and is_explicit and entropy.is_password_like(token)
        return is_password or entropy.is_high_entropy(token)
    min_length = MIN_LENGTH_AFTER_KEY if kind is _NameKind.BARE_KEY else entropy.MIN_LONG_LENGTH
    return len(token) >= min_length and entropy.is_high_entropy(token) and not entropy.is_id_or_hash(token)


def _get_token_span(text: str, start: int, is_quoted: bool) -> tuple[int, int]:
    """Return the span of the whole token, which may continue past the examined text or up to a closing quote."""
    match = (is_quoted and _QUOTED_TOKEN.match(text, start)) or _WHOLE_TOKEN.match(text, start)
    token = match[0] if match else ""
    return start, start + len(token if is_quoted else token.rstrip("."))
