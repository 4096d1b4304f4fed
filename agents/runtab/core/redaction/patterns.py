"""The regular expressions that find secrets in text. Every pattern runs in time linear in the text's length.

Python's `re` is too slow to run on all content, so each rule also has a less precise prefilter. Prefilters run on the
Rust regex engine in pydantic-core, which scans a kilobyte in 1 to 2 microseconds. A prefilter must match wherever its
pattern matches, both in plain text and in the JSON encoding of that text.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from runtab.core.redaction import entropy

MASK = "[masked]"

_KEY_CHAR = "[A-Za-z0-9_-]"
_ALNUM = "[A-Za-z0-9]"
_KEY_FORMATS = "|".join(
    (
        rf"sk-{_KEY_CHAR}{{16,}}",  # OpenAI, Anthropic, OpenRouter, DeepSeek
        rf"rt_{_KEY_CHAR}{{40,}}",  # runtab
        r"A[KS]IA[0-9A-Z]{16}",  # AWS
        rf"(?:AIza|ya29\.|GOCSPX-){_KEY_CHAR}{{24,}}",  # Google
        rf"(?:gh[pousr]|hf|gsk|npm|r8)_{_ALNUM}{{30,}}",  # GitHub, Hugging Face, Groq, npm, Replicate
        rf"(?:xai|pplx)-{_ALNUM}{{30,}}",
        rf"(?:github_pat_|glpat-|pypi-AgE|tvly-|nvapi-|lsv2_){_KEY_CHAR}{{20,}}",
        rf"(?:xox[abeprs]|xapp)-[0-9]{_KEY_CHAR}{{9,}}",  # Slack
        r"hooks\.slack\.com/(?:services|triggers|workflows)/[A-Za-z0-9/]{20,}",
        r"webhook\.office\.com/webhookb2/[A-Za-z0-9@/_-]{20,}",  # Teams
        rf"discord(?:app)?\.com/api/(?:v[0-9]+/)?webhooks/[0-9]+/{_KEY_CHAR}{{16,}}",
        rf"api\.telegram\.org/(?:file/)?bot[0-9]+:{_KEY_CHAR}{{16,}}",
        rf"(?:bot)?[0-9]{{8,10}}:AA{_KEY_CHAR}{{30,}}",  # Telegram
        rf"[sr]k_(?:live|test)_{_ALNUM}{{16,}}",  # Stripe
        r"whsec_[A-Za-z0-9+/=]{24,}",
        rf"SG\.{_KEY_CHAR}{{22}}\.{_KEY_CHAR}{{20,}}",  # SendGrid
    )
)
_PASSWORD_NAME = "pass(?:words?|wd|phrase)"
SECRET_NAME = (
    f"(?:{_PASSWORD_NAME}|secret(?:s|[_-]?string|[_-]?value)?|token|authorization|credentials?"
    "|(?:api|access|account|encryption|private|secret|signing|subscription)[ _-]?keys?)"
)
# The first three letters of any such name. `re` tests them several times faster than it tries each name at each offset.
_SECRET_NAME_START = "(?=[acepst][aceinopru][bcegikst])"
# Pagination cursors and tokenizer tokens, which are not credentials.
NON_SECRET_TOKEN_NAME = re.compile(
    r"(?:page|paging|pagination|next|prev|previous|continuation|continue|cursor|sync|resume|starting"
    r"|(?<![a-z])(?:max|per|first|last|start|end|stop|eos|bos|pad|unk))[ _-]?token\Z",
    re.IGNORECASE,
)
_OPAQUE_TOKEN = re.compile(r"(?:(?:Bearer|Token) )?(?=\S*[0-9_-]|\S{20})\S{8,}", re.IGNORECASE)
_PLACEHOLDER_VALUES = frozenset(("", "none", "null", "true", "false", "str", "string", MASK))
_SENTENCE_OR_CODE = re.compile(r"[A-Z][a-z]*,? .*[.?]|.* [=|] .*")
NAME_SUFFIX_LENGTH = 40  # only this many trailing characters of a name are examined

WORD_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt]))"
_WORD_START_PREFILTER = r"(?:^|[^A-Za-z0-9]|\\[a-z]|\\u....)"
_JWT_HEADER = rf"eyJ{_KEY_CHAR}{{8,}}"
_PEM_HEADER = "-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
_URL_SIGNATURE_PARAMETER = r"[?&](?:sig|key|signature|X-Amz-Signature|X-Goog-Signature)="
QUOTE = r"""\\{0,15}+["']"""  # at any level of escaping
_QUOTED_TEXT = r"(?:(?!(?<!\\)(?P=quote))[^\n])*+"
_YAML_BLOCK_INDICATOR = r"[|>][-+1-9]{0,2}(?![^\s\\])"
VALUE = (
    rf"(?!{_YAML_BLOCK_INDICATOR})(?:[bru](?={QUOTE}))?+"  # a Python string prefix
    rf"(?P<quote>{QUOTE})?(?:(?:Bearer|Basic|Token|Bot|Api-?Key|Key|Digest|Negotiate|NTLM|OAuth|SSWS) +)?+"
    rf"""(?P<secret>(?(quote){_QUOTED_TEXT}|(?![{{\[(])[^\s"',;&\\}})]++))"""
)

# A port number, or a placeholder for one.
_PORT = r"\d{1,5}[/?#,;&|)\]>'`\\]|\W?(?:\w{1,30}_)?(?i:port)\b|\$?\{|<|(?:%[sd]|\*|\.\.\.)/"
_AT_HOST = r"(?=@(?:[\w-]{1,63}+[.:]\w|localhost|\[))"  # a host name, not the rest of the password
_URL_CHARS = r'(?:(?!://)[^\s"]){1,512}'
_URL_PASSWORD = (
    r"://(?=(?P<no_login>[A-Za-z]:/|git@|\[)?)"  # a drive, a Git remote or an IPv6 address
    rf'[^\s/:"]{{0,256}}+:(?P<secret>[^\s/"]{{1,512}}{_AT_HOST}'
    # The password may contain slashes, unless they could be part of a path.
    rf"|(?(no_login)(?!)|(?!{_PORT}))(?:{_URL_CHARS}?{_AT_HOST}|{_URL_CHARS})"
    r'|[^\s/"]{1,512})@'
)

# Lines also match inside a JSON string, such as a tool call's arguments. The `escape` group then captures the
# backslashes of an escaped newline.
_LINE_START = r"""(?:^|(?<=[\n"'])|(?<=\\n))"""
_FIRST_NEWLINE = r"(?:\r?\n|(?P<escape>\\{1,8}+)(?:r(?P=escape))?n)"
_NEWLINE = r"(?(escape)(?:(?P=escape)r)?(?P=escape)n|\r?\n)"
_LINE_CHAR = r"""(?(escape)(?:[^"'\\\n]|'(?![,)\]}]|\Z)|(?P=escape)(?![nr])(?:(?P=escape)|\\*+.))|[^\r\n])"""
# The whole text before the colon, which distinguishes a key from prose and from `if not password:`.
_LABEL = (
    rf"(?P<key_quote>{QUOTE})?(?:[A-Z][\w-]{{0,20}} )?[\w.-]{{0,60}}?"
    r"(?P<name>(?i:%s))(?(key_quote)(?P=key_quote)):"
)
_NESTED_INDENT = r"(?P=indent)(?(item)  ) ++"
_SCALAR_START = r'(?!(?:- )?(?:[{\[(#]|(?:[^\s:\\]|\\{1,15}+"){1,80}+:(?![^\s\\])))'
_VALUE_ON_NEXT_LINE = (
    rf"{_LINE_START}(?P<indent> *+)(?P<item>- )?{_LABEL % SECRET_NAME}"
    rf"(?: [!&][\w!-]{{1,40}}+)?(?P<block> ++{_YAML_BLOCK_INDICATOR})? *+(?:#[^\r\n\\]{{0,200}}+)?{_FIRST_NEWLINE}"
    rf"(?: *+(?(block)|(?:#{_LINE_CHAR}{{0,200}}+)?){_NEWLINE}){{0,8}}"  # blank lines and comments
    rf"(?:(?P<nested>{_NESTED_INDENT})|(?(block)(?!)|(?P=indent)(?! )))"
    rf"(?(block)|{_SCALAR_START}(?(nested)(?:- )?+)(?P<quote>{QUOTE})?)"
    rf"(?P<secret>(?P<first_line>(?(quote){_QUOTED_TEXT}|{_LINE_CHAR}++))"
    rf"(?(nested)(?:(?: *+{_NEWLINE})++{_NESTED_INDENT}(?(block)|{_SCALAR_START}){_LINE_CHAR}++)*+))"
)
# A bullet, a line number or a diff marker.
_LINE_PREFIX = r"""[ \t]*+(?:[^A-Za-z\n"'\\]{0,12}?(?:[^\w\n"'\\]|\\{1,8}+t) *+)??"""
_WORD_CHAR = r"""(?:[^\s"'\\]|["'](?=\w)|\\{1,8}+(?![\\nrt"']))"""
_REST_OF_LINE = (
    rf"""{_LINE_START}{_LINE_PREFIX}{_LABEL % _PASSWORD_NAME}[ \t]++"""
    rf"""(?![{{\[(#]|[bru]?{QUOTE}|{_YAML_BLOCK_INDICATOR})"""
    rf"(?P<secret>(?:(?![,;](?![^\s\\])){_WORD_CHAR}"
    rf"|[,;]? ++(?!#|[\w-]{{1,40}}+[:=])(?={_WORD_CHAR}))++)"  # up to a comment or the next field
)
_RANDOM_MARK = "(?:[0-9]|[a-z][A-Z])"  # a random token has one, and a plain word does not
_NAME_AFTER_VALUE = r" (?:is|as) (?:the|my|your|our) "
_VALUE_BEFORE_NAME = (
    rf"""(?:(?<![^\s"'`(])|(?<=\\n))(?=[!-~]{{0,255}}?{_RANDOM_MARK})(?P<secret>[^\s"'`\\]{{12,256}}+)"""
    rf"""[\\"'`]{{0,16}}+{_NAME_AFTER_VALUE}"""
    rf"(?:[A-Za-z]{{1,20}}+ ){{0,2}}?(?P<name>(?i:{SECRET_NAME}))(?![\w-]| (?!(?:for|to|and|in) ))"
)


def is_secret_value(name: str, value: str) -> bool:
    """Return whether `value` is a secret, given that its `name` matches `SECRET_NAME`."""
    if name[-5:].lower() == "token":
        return not NON_SECRET_TOKEN_NAME.search(name) and bool(_OPAQUE_TOKEN.fullmatch(value))
    return value.lower() not in _PLACEHOLDER_VALUES


def _get_name_suffix(match: re.Match[str]) -> str:
    """Return the `name` group with the text before it, so that `page_token` is distinguishable from `token`."""
    end = match.end("name")
    return match.string[max(0, end - NAME_SUFFIX_LENGTH) : end]


def _is_named_secret(match: re.Match[str]) -> bool:
    return is_secret_value(_get_name_suffix(match), match["secret"])


def _is_password(line: str) -> bool:
    """Distinguish a multi-word password from a sentence about one, and from code such as `bytes | None = None`."""
    first_word, _, remainder = line.partition(" ")
    has_more_words = first_word.isalpha() and remainder[:1].isalnum()  # as in `true love 99`
    is_placeholder = not has_more_words and first_word.rstrip(",;").lower() in _PLACEHOLDER_VALUES
    return not is_placeholder and not _SENTENCE_OR_CODE.fullmatch(line)


def _is_unquoted_password(match: re.Match[str]) -> bool:
    """Check a match of `_REST_OF_LINE`. An unquoted value after a quoted key is source code."""
    return not match["key_quote"] and _is_password(match["secret"])


def _is_secret_on_next_line(match: re.Match[str]) -> bool:
    """Check a match of `_VALUE_ON_NEXT_LINE`."""
    name = _get_name_suffix(match)
    line = match["first_line"].strip()
    if match["block"]:  # an earlier rule may have masked the first line of the block
        return line == MASK or is_secret_value(name, line)
    if not match["nested"]:  # without indentation, only the format of the line associates it with the name
        is_value = any(map(str.isdigit, line)) or (match["name"].lower().startswith("pass") and line.isalpha())
        return is_value and " " not in line and len(line) >= 6 and is_secret_value(name, line)
    if " " in line and not match["quote"]:
        return match["name"].lower().startswith("pass") and _is_password(line)
    return is_secret_value(name, line)


def _has_jwt_payload(match: re.Match[str]) -> bool:
    """The `payload` group is optional in the pattern, so that a long partial match is scanned only once."""
    return bool(match["payload"])


def _is_basic_credentials(match: re.Match[str]) -> bool:
    """Distinguish HTTP Basic authentication from prose such as "Basic Instructions"."""
    return entropy.is_basic_credentials(match["secret"])


def _is_password_with_port_syntax(match: re.Match[str]) -> bool:
    """Distinguish `://user:123/abc@host` from a host, a port and a path such as `package@latest`."""
    return not match["scheme"].endswith(("http", "https", "docker", "oci")) or entropy.is_high_entropy(match["secret"])


def _is_random_token(match: re.Match[str]) -> bool:
    return entropy.is_high_entropy(match["secret"])


def _is_named_random_token(match: re.Match[str]) -> bool:
    return _is_named_secret(match) and _is_random_token(match)


def _is_passphrase(match: re.Match[str]) -> bool:
    return match["secret"].partition(" ")[0] not in _PLACEHOLDER_VALUES


class Rule(NamedTuple):
    """One format of secret."""

    prefilter: str  # in the syntax of Rust's regex crate
    pattern: str  # in the syntax of `re`; its `secret` group is masked
    is_secret: Callable[[re.Match[str]], bool] = bool  # rejects false positives


# Applied in order.
RULES = (
    # A PEM private key, complete or truncated.
    Rule(
        prefilter=_PEM_HEADER,
        pattern=rf"(?P<secret>{_PEM_HEADER}(?:(?:[^-]++|-(?!----))*+-----END [A-Z ]{{0,40}}-----|[\w+/=\s\\]*+))",
    ),
    # An API key in a vendor's format.
    Rule(
        prefilter=rf"{_WORD_START_PREFILTER}(?:{_KEY_FORMATS})",
        pattern=rf"{WORD_START}(?P<secret>{_KEY_FORMATS})",
    ),
    # A JSON Web Token.
    Rule(
        prefilter=rf"{_JWT_HEADER}\.",
        pattern=rf"{WORD_START}(?P<secret>{_JWT_HEADER}(?P<payload>\.[\w.-]{{8,}})?)",
        is_secret=_has_jwt_payload,
    ),
    # scheme://user:SECRET@host
    Rule(prefilter=r'://[^ /"]*:[^ "]+@', pattern=_URL_PASSWORD),
    # scheme://SECRET@host
    Rule(
        prefilter=rf"://{_ALNUM}{{20,}}@",
        pattern=rf"://(?P<secret>{_ALNUM}{{20,}}+)@",
        is_secret=_is_random_token,
    ),
    # scheme://user:123/SECRET@host
    Rule(
        prefilter=r'://[^ /"]*:[0-9]+/[^ "]+@',
        pattern=(
            r"(?<![a-z])(?P<scheme>[a-z]{1,20}+)://(?!localhost:)[\w-]{0,64}+:"
            r'(?P<secret>\d{1,5}+/[^\s"@?:]{1,256}+)(?<!/)@[A-Za-z]'
        ),
        is_secret=_is_password_with_port_syntax,
    ),
    # ?signature=SECRET
    Rule(
        prefilter=rf"{_URL_SIGNATURE_PARAMETER}[A-Za-z0-9%_+/=-]{{20}}",
        pattern=rf"{_URL_SIGNATURE_PARAMETER}(?P<secret>[\w%+/=-]{{20,}})",
    ),
    # Bearer SECRET
    Rule(
        prefilter=r"(?i-u:bearer) (?:[A-Za-z.~+/_-]*[0-9]|[A-Za-z.~+/_-]{20})",
        pattern=r"(?i:bearer) (?P<secret>(?=[A-Za-z.~+/_-]{0,19}[0-9]|[A-Za-z.~+/_-]{20})[\w.~+/-]{8,}=*)",
    ),
    # Basic SECRET
    Rule(
        prefilter=r"Basic [A-Za-z0-9+/][a-z]*[A-Z0-9+/]",
        pattern=r"Basic (?P<secret>[A-Za-z0-9+/]{8,}=*)",
        is_secret=_is_basic_credentials,
    ),
    # Cookie: SECRET
    Rule(
        prefilter=r"""(?i-u:cookies?)[\\"']*:""",
        pattern=r"""(?i:cookie)[\\"']{0,16}+: ?[\\"']{0,16}+(?P<secret>[\w.-]++=[^\n"'\\]*)""",
    ),
    # A value on the lines after its name, as in YAML.
    Rule(
        prefilter=rf"""(?i-u:{SECRET_NAME})[\\"']*: *[|>!&#\\\r\n]""",
        pattern=_VALUE_ON_NEXT_LINE,
        is_secret=_is_secret_on_next_line,
    ),
    # password: SECRET WITH SPACES
    Rule(
        prefilter=rf"""(?i-u:{_PASSWORD_NAME})[\\"']*:""",
        pattern=_REST_OF_LINE,
        is_secret=_is_unquoted_password,
    ),
    # ... with password: SECRET WITH SPACES
    Rule(
        prefilter=rf"(?i-u:{_PASSWORD_NAME}): [a-z]+ ",
        pattern=rf"(?i:{_PASSWORD_NAME}): (?P<secret>[a-z]{{1,40}}+(?: \w{{1,80}}+(?![:=(]| [=|])){{1,8}}+)",
        is_secret=_is_passphrase,
    ),
    # name=SECRET or "name": "SECRET"
    Rule(
        prefilter=rf"""(?i-u:{SECRET_NAME})[\\"'*]*(?: |\\t|\t)*[:=]""",
        pattern=(
            rf"""(?i){_SECRET_NAME_START}(?P<name>{SECRET_NAME})[\\"'*]{{0,16}}+[ \t]*+"""
            rf"(?:=>|:=|[:=])(?![:=])(?:\*\* )?+[ \t]*+{VALUE}"
        ),
        is_secret=_is_named_secret,
    ),
    # SECRET is the name
    Rule(
        prefilter=rf"{_RANDOM_MARK}[!-~]*{_NAME_AFTER_VALUE}(?:[A-Za-z]+ )*(?i-u:{SECRET_NAME})",
        pattern=_VALUE_BEFORE_NAME,
        is_secret=_is_named_random_token,
    ),
    # ;Pwd=SECRET, in an ODBC connection string.
    Rule(prefilter=r"; ?(?i-u:pwd)=", pattern=r"""; ?(?i:pwd)=(?P<secret>[^\s;"'\\]++)"""),
    # <name>SECRET</name>
    Rule(
        prefilter=rf"(?i-u:{SECRET_NAME})>[^<]",
        pattern=rf"(?i)<[\w:.-]{{0,30}}?(?P<name>{SECRET_NAME})>(?P<secret>[^<]{{1,512}}+)</",
        is_secret=_is_named_secret,
    ),
    # curl -u user:SECRET
    Rule(
        prefilter=r" (?:-u|--user) [^ :]+:[^ ]",
        pattern=r"""\bcurl\b[^\n]{0,512}? (?:-u|--user) [^\s:]{1,256}+:(?P<secret>[^\s"'\\]++)""",
    ),
    # mysql -pSECRET, and other programs whose password option is one letter.
    Rule(
        prefilter=r"(?:mysql|mariadb).* -p[^ ]|(?:sshpass|login|mongo).* -p|redis-cli.* -a ",
        pattern=(
            r"\b(?:(?:mysql|mariadb)[\w-]{0,10}+ (?:[^\n|;&]{0,256}? )??-p|sshpass -p ?"
            r"|(?:(?:docker|podman|az) login|mongo(?:sh|dump|restore)?) (?:[^\n|;&]{0,256}? )??-p "
            r"|redis-cli (?:[^\n|;&]{0,256}? )??-a )"
            rf"""(?P<quote>{QUOTE})?(?P<secret>(?(quote){_QUOTED_TEXT}|(?!-)[^\s"'\\]++))"""
        ),
    ),
    # --name SECRET
    Rule(
        prefilter=rf"(?i-u:--[a-z-]*{SECRET_NAME}) ",
        pattern=rf"(?i)(?<![\w-])--[a-z-]{{0,30}}?(?P<name>{SECRET_NAME}) (?!-){VALUE}",
        is_secret=_is_named_secret,
    ),
)
