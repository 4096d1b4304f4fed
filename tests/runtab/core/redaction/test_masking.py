import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtab.core.redaction import MASK, mask_json, mask_json_members, mask_text, masking, serialize_value

RANDOM_TEXT = "Zq7Xw2Lp9Rt4Vb6Nm1Kd8Hs3Gf5Jc0YeZq7Xw2Lp9Rt"  # every secret in this file is fake
PEM_BODY = f"{RANDOM_TEXT}\n{RANDOM_TEXT}=="
KEY_PREFIXES = (
    "sk- sk-proj- sk-ant-api03- rt_ AIza ya29. ghp_ github_pat_ glpat- hf_ gsk_ xai- xoxb-12- sk_live_ whsec_"
)
KEYS = [
    *(prefix + RANDOM_TEXT for prefix in KEY_PREFIXES.split()),
    "AKIA" + "Q7" * 8,
    f"eyJ{RANDOM_TEXT}.eyJ{RANDOM_TEXT}.{RANDOM_TEXT}",
]
# Pairs of a format string and the secret to substitute into it.
LABELED_SECRETS = [
    ("Authorization: Bearer {}", RANDOM_TEXT),
    ("curl -H 'authorization: Basic {}' x", "dXNlcjpodW50ZXIy"),
    ("sent Basic {} upstream", "dXNlcjpodW50ZXIy"),
    ("used bearer {} twice", "abc123def456"),
    ("postgres://app:{}@db:5432/x", "p@ss:w0rd"),
    ("redis://:{}@cache", "hunter2"),
    ("postgres://app:{}@db:5432/x?owner=bob@work", "aB3/xY+9/z=="),
    ("amqp://app:{}@queue/jobs", "/9p@ss/w0rd"),
    ("s3://bob@example.com:{}@bucket", "7Zq/Xw2"),
    ("git+https://bob:{}@git.example/a/b.git@main", "hunter2"),
    ("password={}&user=bob", "hunter2"),
    ("DB_PASSWORD = '{}'", "correct horse, battery"),
    ("{{'api_key': b'{}'}}", "hunter2"),
    ("**Password:** {} then", "hunter2"),
    ("**Password**: {} then", "hunter2"),
    ("Server=db;Uid=bob;Pwd={};", "hunter2"),
    ("My API key: {} thanks", "abcd1234"),
    ("export AWS_SECRET_ACCESS_KEY={}", RANDOM_TEXT + "/+x"),
    ("GITHUB_TOKEN={}", "0123456789abcdef"),
    ("x-api-key:\t{}", "abcd1234"),
    ("tool --client-secret {} --verbose", "abcd1234"),
    ("<db:Password>{}</db:Password>", "two words"),
    ("curl -s -u bob:{} localhost", "hunter22"),
    ("Cookie: {}", "session=abc; theme=dark"),
    ("https://files.example/a?sv=1&sig={}&x=1", RANDOM_TEXT),
    ('{{"password": "{}", "user": "bob"}}', r"a \" quote"),
    ("{{'api_key': '{}', 'n': 1}}", "abcd"),
    ("a {} b", f"-----BEGIN RSA PRIVATE KEY-----\nProc-Type: 4,X\n{PEM_BODY}\n-----END RSA PRIVATE KEY-----"),
    ("cut short: {}", f"-----BEGIN PRIVATE KEY-----\n{PEM_BODY}"),
]
MULTI_WORD_SECRETS = [
    ("db:\n  password: |\n    {}\n  user: bob\n", 'hunter2\n\n      it\'s "two": a\\b'),
    ("- password: >- # folded\r\n    {}\r\n  user: bob", "correct horse\r\n    battery staple"),
    ("credentials:\n  api_key: |2\n    {}\n  region: eu", "abcd\n    efgh"),
    ("secret: |\n  {}\nnext: 1", f"{KEYS[0]}\n  and more"),
    ("password:\n  {}\nuser: bob", "hunter2"),
    ("password:\n  # rotated\n  {}\nuser: bob", "correct horse\n  battery staple"),
    ('  "client_secret":\n    "{}",\n  "user": "bob"', "two words"),
    ("api_keys:\n  - {}\nuser: bob", "abcd\n  - efgh"),
    ("Password:\n{}\nWelcome back", "hunter2"),
    ("password: {}", "correct horse battery staple"),
    ("password: {}", "true love 99"),
    ("user: bob\n  DB_PASSWORD: {}  # rotated\nhost: db", "it's a&b;c, café (2)"),
    ("Wifi password: {}, network: home", "correct horse"),
    ("    12\tpassphrase: {}\n    13\tuser: bob", "correct horse"),
    ("+  - password: {}\n", "correct horse"),
]
NON_SECRET_TEXTS = [
    "The key point is that a token is a unit of text, and the secret of a good password is length.",
    "task-management-system-overview and risk-assessment-of-everything",
    "max_tokens=4096, input_tokens: 123456789, token: the",
    '{"next_page_token": "CiAKGjBpNDd2Nmp2Zml2", "pageToken": "abc123456789", "NextToken": "abc123456789"}',
    "docker run -u 1000:1000 image <max_tokens>50</max_tokens>",
    "https://example.com:8443/users/@bob?page_token=abc123456789",
    "the bearer of bad news had bearer responsibilities; see Basic AUTHENTICATION",
    "def login(password: str, token: None = None): return password == other",
    "550e8400-e29b-41d4-a716-446655440000 call_Zq7Xw2Lp9Rt4Vb6Nm1Kd8Hs3",
    "-----BEGIN PUBLIC KEY-----\nabc\n-----END PUBLIC KEY-----",
    "http://localhost:5173/@vite/client http://[::1]:80/a@b http://host:${PORT}/a@b http://host:port/?to=a@b.example",
    "git+ssh://git@git.example:team/app.git@v1 file://C:/Users/bob@work https://a.example/wiki/Talk:A/b@c",
    "if not password:\n    raise ValueError\nclass Token:\n    pass\nif secret:\n    return",
    "password:\n  type: string\nsecrets:\n  # shared\n  - name: db\napi_key:\nport: 8080",
    "Args:\n    password:\n        The user's password.\n    token:\n        what to count",
    "- password:\n  user: bob\nnext_page_token: |\n  abc123456789\nsecret: |\nport: 8080",
    "Password:\nSorry, try again.\nSecrets:\n  keep them out of git",
    "password: str = Field(min_length=8)\npassword: string;",
]


def serialize_and_mask(value):
    return json.loads(mask_json(serialize_value(value)))


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("template", ["{}", "use {} now", "line\n{}\n", "é{}", "\x01{}", r"escaped\n{}", "KEY_{}"])
def test_api_key_is_masked_in_any_context(key, template):
    assert mask_text(template.format(key)) == serialize_and_mask(template.format(key)) == template.format(MASK)


@pytest.mark.parametrize(("text", "secret"), LABELED_SECRETS)
def test_labeled_secret_is_masked_without_changing_surrounding_text(text, secret):
    assert mask_text(text.format(secret)) == serialize_and_mask(text.format(secret)) == text.format(MASK)
    assert mask_text(text.format(MASK)) == text.format(MASK)


@pytest.mark.parametrize(("text", "secret"), MULTI_WORD_SECRETS)
@pytest.mark.parametrize("depth", [0, 1, 2])
def test_multi_word_secret_is_fully_masked_at_any_json_depth(text, secret, depth):
    original = text.format(secret)
    expected = text.format(MASK)
    for _ in range(depth):
        original = json.dumps({"file": original, "n": 1})
        expected = json.dumps({"file": expected, "n": 1})
    assert mask_text(original) == serialize_and_mask(original) == mask_text(expected) == expected


@pytest.mark.parametrize(
    ("text", "word"),
    [("password: {} one that you chose.", "The"), ("password: {} | None", "bytes"), ("'password': {} or x,", "given")],
)
def test_only_first_word_of_sentence_or_code_after_secret_name_is_masked(text, word):
    assert mask_text(text.format(word)) == text.format(MASK)


@pytest.mark.parametrize("text", NON_SECRET_TEXTS)
def test_text_without_secrets_is_unchanged(text):
    assert mask_text(text) == serialize_and_mask(text) == text
    assert mask_text(json.dumps(text)) == json.dumps(text)


def test_json_with_prose_about_keys_is_returned_without_parsing():
    encoded = b'{"text": "%b", "key": 1, "max_tokens": 5}' % f"{NON_SECRET_TEXTS[0]} {NON_SECRET_TEXTS[1]}".encode()
    assert mask_json(encoded) is encoded


def test_member_without_secret_like_word_is_not_parsed_when_another_member_is_masked():
    spaced_member = b'"a": { "max_tokens": 5, "author": "upwd passed" }'
    members = [spaced_member, b'"b":{"password":"hunter2"}', b'"c":["docker login","-p","hunter2"]']
    assert mask_json_members(members) == [
        spaced_member,
        b'"b":{"password":"[masked]"}',
        b'"c":["docker login","-p","[masked]"]',
    ]


@pytest.mark.parametrize("name", ["pw", "PWD", "userPw", "dbpwd", "DBpw", "\npw", "\x1fpwd", "épw"])
def test_short_password_name_is_recognized_at_every_kind_of_word_start(name):
    assert serialize_and_mask(f"{name}={RANDOM_TEXT}") == f"{name}={MASK}"


def test_plain_word_is_masked_after_every_secret_name():
    key_names = [
        f"{kind}_key"
        for kind in ["api", "access", "account", "encryption", "private", "secret", "signing", "subscription"]
    ]
    for name in ("passwd", "secret", "Authorization", "credentials", *key_names):
        assert mask_text(f"{name}=hunter") == f"{name}={MASK}"


def test_json_values_are_masked_by_key():
    secrets = {"password": 1234, "X-Api-Key": ["a"], "clientSecret": "b", "access_token": RANDOM_TEXT, "Cookie": "c"}
    non_secrets = {
        "max_tokens": 4096,
        "next_page_token": RANDOM_TEXT,
        "token": "Hello",
        "api_key": None,
        "key": "name",
        "properties": {"password": {"type": "string"}},
    }
    expected = {name: [MASK] if name == "X-Api-Key" else MASK for name in secrets}
    assert serialize_and_mask([secrets, non_secrets, {KEYS[0]: 1}]) == [expected, non_secrets, {MASK: 1}]


@pytest.mark.parametrize(
    "build_value",
    [
        lambda secret: {"credentials": {"type": "basic", "pass": secret}},
        lambda secret: {"password": {"old": secret, "new": [secret]}},
        lambda secret: {"cookies": {"sessionid": secret}},
        lambda secret: ["psql", "--password", secret, "--verbose"],
        lambda secret: {"headers": [["X-Api-Key", secret]], "required": ["password", "user"]},
        lambda secret: {"api_keys": [secret]},
        lambda secret: {"SecretString": secret},
        lambda secret: [{"name": "DB_PASSWORD", "value": secret}, {"name": "DB_HOST", "value": "db"}],
    ],
)
def test_secret_name_applies_to_nested_and_adjacent_values(build_value):
    assert serialize_and_mask(build_value("hunter2")) == build_value(MASK)


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_json_inside_string_remains_valid_after_masking(depth):
    value = {"password": 'say "hi" now', "user": "bob"}
    for _ in range(depth):
        value = json.dumps(value)
    value = serialize_and_mask(value)
    for _ in range(depth):
        value = json.loads(value)
    assert value == {"password": MASK, "user": "bob"}


FRAGMENTS = ["password", "Token", "api key", "cookie", "--", ":", "=", " ", "\t", "\n", '"', "'", "\\", "://", "@", "é"]
FRAGMENTS += ["password:", "\n  ", "\\n", " |", "#", "/"]


@given(st.lists(st.sampled_from([*FRAGMENTS, "Bearer ", "sk-", "a=b", RANDOM_TEXT]), max_size=12).map("".join))
def test_prefilter_matches_wherever_pattern_matches(text):
    expected = text
    for rule in masking._get_compiled_rules():
        expected = rule.pattern.sub(rule.mask_match, expected)
    assert mask_text(text) == serialize_and_mask(text) == expected


PARTIAL_MATCHES = ["eyJaaaaaaaaa-", "password ", "://a:", "\\", "bearer a", "--a", "token='", " ", "-"]
PARTIAL_MATCHES += [
    "://a:/",
    '"password: #',
    '# "secret:\n',
    "\n",
    "'",
    "password:\n",
    r"\nsecret: |\n",
    "'password: a ",
]


@pytest.mark.parametrize("fragment", PARTIAL_MATCHES)
def test_long_sequence_of_partial_matches_is_masked_in_linear_time(fragment):
    """A pattern that takes quadratic time would need many minutes."""
    labeled_secrets = " ".join(text.format(secret) for text, secret in LABELED_SECRETS[:-1])
    text_matching_all_rules = f"{labeled_secrets}\npassword:\n {KEYS[-1]}"
    assert "hunter2" not in mask_text(f"{fragment * (2**18 // len(fragment))}\n{text_matching_all_rules}")
