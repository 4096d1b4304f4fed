import json
import string
from random import Random

import pytest

from runtab.core.redaction import MASK, mask_json, mask_text, serialize_value

# Every secret in this file is fake.
SECRETS = [
    "Zq7Xw2Lp9Rt4Vb6Nm1Kd8Hs3",
    "9f86d081884c7d659a2feaa0c55ad015",
    "wJ4lrXUt/K7MDq+bPxRf9CYzQ2kEy3T8uHn5Vw==",
    "7c9e6679-7425-40de-944b-e07fc1f90ae7",
    "qXvTbRmZkLpWdNcHjYsG",
    "T7!kq#9Zp@2x$Lm",
]
TEMPLATES = [
    "Authorization: Api-Key <S>",
    "Authorization: Splunk <S>",
    'api_key: str = "<S>"',
    'api_key: Optional[str] = "<S>"',
    'api_key: str | None = "<S>"',
    'const apiKey: string = "<S>";',
    'var apiKey string = "<S>"',
    'os.environ["X_API_KEY"] = "<S>"',
    'os.getenv("OPENAI_KEY", default="<S>")',
    "connection.setPassword('<S>');",
    "- name: DB_PASSWORD\n  value: <S>\n- name: DB_HOST",
    '{"key": "DB_PASSWORD", "value": "<S>"}',
    '<add key="ApiKey" value="<S>" />',
    '[("Authorization", "<S>")]',
    "DB_PASS=<S>",
    "MYSQL_PWD=<S> ./backup",
    "SECRET_KEY_BASE=<S>",
    "AZURE_OPENAI_KEY=<S>\nREGION=eu",
    "STRIPE_KEY_ACME=<S>",
    "DBPASS=<S>",
    "requirepass <S>",
    "masterkey: <S>",
    'export KEY="<S>"',
    "DB_PASSWORD,<S>",
    'password.value = "<S>"',
    'process.env.API_KEY ?? "<S>"',
    "SET PASSWORD FOR bob = '<S>';",
    "<key>APIKey</key>\n<string><S></string>",
    "ENV DB_PASSWORD <S>",
    "aws configure set aws_secret_access_key <S>",
    "CREATE USER bob WITH PASSWORD '<S>';",
    "ALTER USER bob IDENTIFIED BY '<S>';",
    "mysql -u root -p<S> shop",
    "sshpass -p '<S>' ssh db",
    '{"auths": {"registry.example": {"auth": "<S>"}}}',
    "    client-key-data: <S>\n",
    "machine example.com login bob password <S>",
    "| password | <S> |",
    "The password is <S>.",
    "password:\n<S>",
    "    12\tpassword:\n    13\t  <S>\n",
    "+password:\n+  <S>\n",
    "APPKEY=<S>",
    "authkey=<S>",
    '{"name": "DB_PASS", "type": "env", "value": "<S>"}',
    "{'Name': '/prod/db/password', 'Type': 'SecureString', 'Value': '<S>'}",
    "- name: API_KEY\n  description: For billing\n  value: <S>\n",
    "GITHUB_PAT=<S>",
    '{"azureDevopsPat": "<S>"}',
    "HASH_SALT: <S>",
    "wifi_psk = <S>",
    "GET /cart?sessionid=<S>&page=2",
    "JSESSIONID=<S>; Path=/",
    "PHPSESSID <S>",
    "The password for the admin is <S>",
    "The API key for the staging environment is now <S>.",
    "Token (read only): <S>",
    "Your token for staging:\n<S>",
    'vault put secret billing "<S>"',
    '{"api_key_staging": "<S>"}',
    "here is my key: <S>",
    'api_key = SecretStr("<S>")',
    "Log in with <S> as the password.",
    "`<S>` is your new API key",
]
LOOSE_TEMPLATES = [
    "The password for the admin <S>",
    "login with password: two <S>",
    "password:\n  Use <S> today.",
    "Your API key is:\n\n    <S>",
    "key:\r\n  <S>",
    "https://hooks.slack.com/triggers/T1/2/<S>",
    "https://acme.webhook.office.com/webhookb2/a@b/IncomingWebhook/<S>/c",
    "https://<S>@git.example/a/b",
    "https://app:123/<S>@db.example/x",
    "https://discord.com/api/webhooks/123456789012345678/<S>",
    "https://api.telegram.org/bot123456789:<S>/sendMessage",
]
NON_SECRET_TEXTS = [
    "9f86d081884c7d65 Fix the password reset\n3f2a9c1e5b7d4f60 Add auth\n1b4f0e9851971998 Bump",
    "Fixed token refresh in 9f86d081884c7d659a2feaa0c55ad015a3bf4f1b",
    "The token expired for request 7c9e6679-7425-40de-944b-e07fc1f90ae7",
    "The token expired for request: 7c9e6679-7425-40de-944b-e07fc1f90ae7",
    "token refreshed user=7c9e6679-7425-40de-944b-e07fc1f90ae7",
    "token refresh failed: req_Zq7Xw2Lp9Rt4Vb6Nm1Kd8Hs3",
    "The token expired, and the order is 9f86d081884c7d659a2feaa0c55ad015",
    "9f86d081884c7d659a2feaa0c55ad015 is the token refresh commit",
    "Zq7Xw2Lp9Rt4Vb6Nm1Kd8Hs3 is the next page token",
    '{"session_id": "9f86d081884c7d659a2feaa0c55ad015", "sessionId": "Zq7Xw2Lp9Rt4Vb6Nm1Kd8Hs3"}',
    '{"PATH": "Zq7Xw2Lp9Rt4Vb6Nm1Kd8Hs3", "compat": "Zq7Xw2Lp9Rt4Vb6Nm1Kd8Hs3", "salt": "2 teaspoons"}',
    "Pat added salt and pepper in 9f86d081884c7d659a2feaa0c55ad015",
    "auth failed for req_Zq7Xw2Lp9Rt4Vb6Nm1Kd8Hs3",
    '{"token": null, "trace": "Zq7Xw2Lp9Rt4Vb6Nm1Kd8Hs3"}',
    '{"token_id": "Zq7Xw2Lp9Rt4Vb6Nm1Kd8Hs3", "api_key_hash": "9f86d081884c7d659a2feaa0c55ad015"}',
    '{"idempotency_key": "9f86d081884c7d659a2feaa0c55ad015", "publicKey": "Zq7Xw2Lp9Rt4Vb6Nm1Kd8Hs3"}',
    '{"key": "7c9e6679-7425-40de-944b-e07fc1f90ae7", "author": "Zq7Xw2Lp9Rt4Vb6Nm1Kd8Hs3"}',
    '{"password_changed": "2027-01-09T13:44:17Z", "PWD": "/home/bob/project2"}',
    "GET /auth/7c9e6679-7425-40de-944b-e07fc1f90ae7 200",
    "token limit for claude-sonnet-4-5-20250929 and gpt-4o-mini-2024-07-18",
    "auth = getAuthenticatedUserById(user); pass internationalization",
    "Use a secret. Zq7Xw2Lp9Rt4Vb6Nm1Kd8Hs3 is the order number",
    'auth = "Basic " + base64.b64encode(login); import TokenGrant as OAuth2RefreshTokenGrant',
    "- name: DB_PASSWORD\n  valueFrom: vault\n- name: DB_HOST\n  value: db1",
    '[{"name": "password", "type": "text"}, {"label": "City", "value": "Oslo"}]',
    "client-certificate-data: LS0tLS1CRUdJTiBDRVJUSUZJQ0FURS0tLS0t",
    "mysql -p shop; mkdir -p build; docker run mysql -p 3306:3306; http://registry:4873/package@latest",
]


def serialize_and_mask(value):
    return json.loads(mask_json(serialize_value(value)))


def assert_secret_is_masked(template, secret):
    text = template.replace("<S>", secret)
    masked = mask_text(text)
    assert MASK in masked
    assert not any(secret[index : index + 5] in masked for index in range(len(secret) - 4)), masked
    assert serialize_and_mask(text) == mask_text(masked) == masked
    assert secret[2:10] not in json.loads(mask_text(json.dumps(text)))


@pytest.mark.parametrize("template", TEMPLATES)
def test_value_of_a_secret_like_name_is_masked_in_any_syntax_and_format(template):
    for secret in SECRETS:
        assert_secret_is_masked(template, secret)


@pytest.mark.parametrize("template", LOOSE_TEMPLATES)
def test_random_token_near_a_secret_like_name_is_masked(template):
    assert_secret_is_masked(template, SECRETS[0])


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("Authorization: Api-Key <S>", SECRETS[0]),
        ('api_key: str = "<S>"  # test', SECRETS[2]),
        ("ENV DB_PASSWORD <S>\nUSER app", "hunter2"),
        ("WITH PASSWORD '<S>';", "hunter2"),
        ("DB_PASS=<S>", "hunter2"),
        ("DB_PASS:\n  <S>", "hunter2"),
        ("DB_PASS\t= <S>", "hunter2"),
        ("mysql -p<S> shop", "hunter"),
        ('"auth": "<S>"', "dXNlcjpwYXNz"),
        ("login with password: <S>", "two words"),
        ("postgres://user:<S>@host/db", "123/abc"),
        ("password:\n<S>", "hunter"),
        ("client-key-data: <S>\n", SECRETS[0] * 100 + "="),
    ],
)
def test_only_the_secret_is_replaced(template, secret):
    text = template.replace("<S>", secret)
    assert mask_text(text) == serialize_and_mask(text) == template.replace("<S>", MASK)


@pytest.mark.parametrize(
    "build_value",
    [
        lambda secret: {"key": "DB_PASSWORD", "value": secret},
        lambda secret: {"value": secret, "type": "text", "name": "DB_PASS"},
        lambda secret: {"Name": "/prod/db/password", "Type": "SecureString", "Value": secret},
        lambda secret: {"value": secret, "name": "S3_TOKEN"},
        lambda secret: {"name": "SECRET_KEY_BASE", "type": "text", "value": secret},
        lambda secret: {"auth": {"user": "bob", "value": secret}},
        lambda secret: {"ParameterKey": "DbPass", "ParameterValue": secret},
        lambda secret: [["Authorization", secret], ["Accept", "text/plain"]],
        lambda secret: {"DB_PASS": secret, "SECRET_KEY_BASE": {"value": secret}, "id": SECRETS[0][::-1]},
        lambda secret: {"auths": {"registry.example": {"auth": secret}}},
        lambda secret: {"auth": ["bob", secret], "client-key-data": secret},
        lambda secret: ["aws", "configure", "set", "aws_secret_access_key", secret],
        lambda secret: ["mysql", "-u", "root", f"-p{secret}"],
        lambda secret: ["sudo", "docker", "exec", "db", "mysql", f"-p{secret}"],
        lambda secret: ["docker", "login", "-u", "ci", "-p", secret],
    ],
)
def test_name_in_a_json_structure_applies_to_its_value(build_value):
    for secret in SECRETS:
        assert serialize_and_mask(build_value(secret)) == build_value(MASK)


@pytest.mark.parametrize("text", NON_SECRET_TEXTS)
def test_ordinary_text_ids_and_hashes_are_unchanged(text):
    assert mask_text(text) == serialize_and_mask(text) == text
    if text.startswith("{"):
        assert serialize_and_mask(json.loads(text)) == json.loads(text)


@pytest.mark.parametrize(
    "alphabet",
    [
        string.ascii_letters + string.digits,
        string.ascii_letters + string.digits + "+/",
        string.ascii_letters + string.digits + "-_",
        string.ascii_lowercase + string.digits,
        string.digits + "abcdef",
    ],
)
def test_at_least_99_percent_of_random_tokens_are_masked(alphabet):
    generator = Random(1)
    secrets = ["".join(generator.choices(alphabet, k=generator.randint(20, 64))) for _ in range(1000)]
    unmasked = [secret for secret in secrets if secret[4:] in serialize_and_mask(f"export AZURE_OPENAI_KEY {secret}")]
    assert len(unmasked) <= 10, unmasked


@pytest.mark.parametrize("fragment", ["token-", "key ", "DB_PASS a1 ", "auth\\", "mysql ", "a://b:1/", "secret #*"])
def test_long_sequence_of_names_is_masked_in_linear_time(fragment):
    """A rule that takes quadratic time would need many minutes."""
    text = f"{fragment * (2**17 // len(fragment))}\nmysql -px a://b:1/c@d ENV DB_PASSWORD {SECRETS[0]}"
    assert SECRETS[0] not in mask_text(text)
