"""Masks anything that looks like a secret. A CI system masks only the secrets that it was told about."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from checks.explain.log_line import LogLine

MASK = "***"

# The end of a name that suggests a secret, such as "DB_PASSWORD", "client_secret" or "api-key".
_SECRET_NAME = (
    r"(?:password|passwd|passphrase|[_-]pwd|[_-]pass|secret|token|credentials?|[_-]auth|[_-]pat|[_-]sk"
    r"|(?:api|access|secret|private|account|signing|encryption|license|deploy|transfer|master|app)[_-]?key)"
    r"(?:[_-]?(?:base|value))?"
)
# A value in quotes, or else one word.
_VALUE = r"""(?:"[^"]+"|'[^']+'|["']?[^\s"'&]+)"""
_PRIVATE_KEY_HEADER = r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----"

# In each pattern, the group `keep` stays and the rest of the match is masked. In the examples, X is the secret.
_SECRET_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        # ::add-mask::X
        r"(?P<keep>::add-mask::).+",
        # A private key on one line.
        rf"(?P<keep>{_PRIVATE_KEY_HEADER}).+",
        # https://user:X@example.com
        r"(?P<keep>://[^\s/:@]*:)[^\s/]+(?=@)",
        # https://X@example.com
        r"(?P<keep>://)[\w-]{20,}(?=@)",
        # Authorization: Bearer X
        r"(?i)(?P<keep>(?:authorization|cookie)[\"']?\s?[:=]\s*[\"']?(?:(?:bearer|basic|token) )?)[^\"']{4,}",
        # bearer X, where X has a digit
        r"(?i)(?P<keep>\bbearer )(?=[\w.~+/-]*\d)[\w.~+/=-]{8,}",
        # API_KEY=X, but not token==1
        rf"(?i)(?P<keep>{_SECRET_NAME}=)(?!=){_VALUE}",
        # "client_secret": "X"
        rf"(?i)(?P<keep>{_SECRET_NAME}[\"']?\s?(?::|=>?)\s*)(?:\"[^\"]{{4,}}\"|'[^']{{4,}}')",
        # token: X, where X has a digit. Without that condition, the error "Unexpected token: name" would be masked.
        rf"(?i)(?P<keep>{_SECRET_NAME}\s?[:=]\s*)(?=[^\s\"']*\d)[^\s\"':][^\s\"']{{5,}}",
        # Password: X, at the end of a line
        r"(?P<keep>(?:(?i:password|passwd|passphrase)|_(?:SECRET|TOKEN|KEY)): +)\S+$",
        # --api-key X
        rf"(?i)(?P<keep>--[a-z-]{{0,30}}?{_SECRET_NAME} +)(?!-){_VALUE}",
        # SIGN_KEY=X
        r"(?P<keep>\b[A-Z][A-Z0-9_]{0,60}_KEY=)\S{8,}",
        # https://example.com/file?sig=X
        r"(?i)(?P<keep>[?&](?:sig|signature|x-amz-signature|x-goog-signature|key|code)=)[^\s&\"']{8,}",
        # curl -u user:X, but not docker run -u 1000:1000
        r"(?P<keep>(?: -u| --user) [^\s:]+:)(?!\d+\b)\S+",
        # docker login -p X
        r"(?P<keep>\b(?:login|sshpass)\b.{0,200}? -p ?)\S+",
        # The address of a webhook.
        r"(?P<keep>hooks\.slack\.com/services/|discord\.com/api/webhooks/)\S+",
        # A token with a well-known prefix, such as GitHub's "ghp_".
        r"(?P<keep>)(?<![A-Za-z0-9])(?:gh[pousr]_|github_pat_|glpat-|glrt-|xox[abeprs]-|npm_(?=[A-Za-z0-9]{30})|pypi-Ag"
        r"|hf_(?=[A-Za-z0-9]{30})|dckr_pat_|[sr]k_(?:live|test)_|sk-|AIza|ya29\.)[\w-]{16,}",
        # An AWS access key ID.
        r"(?P<keep>)\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",
        # A JSON Web Token.
        r"(?P<keep>)(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}(?:\.[\w-]*)?",
    )
]

_PRIVATE_KEY_START = re.compile(_PRIVATE_KEY_HEADER)
_BASE64_AT_END_OF_LINE = re.compile(r"(?<![A-Za-z0-9+/=])[A-Za-z0-9+/=]{4,}$")
_MAX_KEY_LINES = 120  # an 8192-bit key has 100 lines
_MIN_FULL_KEY_LINE = 40  # characters; only the last line of a key is shorter
# The command with which a GitHub Actions job declares a secret.
_ADD_MASK_COMMAND = re.compile(r"::add-mask::(?P<secret>\S.{3,})")
_MAX_DECLARED_SECRETS = 200


@dataclass(frozen=True)
class Secrets:
    """Masks the secrets in text that is quoted from one log."""

    values: tuple[str, ...]
    """Secrets that no pattern would recognise, but that other lines of the log reveal. The longest comes first."""

    @classmethod
    def of(cls, lines: Iterable[LogLine]) -> "Secrets":
        """Collect the values that the job declared with `::add-mask::`, and each line of any private key."""
        declared: list[str] = []
        key_lines: list[str] = []
        key_ends_by = 0  # the last line number that can still be part of a private key
        for line in lines:
            if "-----" in line.text:
                starts_key = _PRIVATE_KEY_START.search(line.text) and "-----END" not in line.text
                key_ends_by = line.number + _MAX_KEY_LINES if starts_key else 0
                continue

            base64 = _BASE64_AT_END_OF_LINE.search(line.text) if line.number <= key_ends_by else None
            if base64:
                follows_full_line = bool(key_lines) and len(key_lines[-1]) >= _MIN_FULL_KEY_LINE
                if len(base64[0]) >= _MIN_FULL_KEY_LINE or follows_full_line:
                    key_lines.append(base64[0])
            elif "::add-mask::" in line.text and len(declared) < _MAX_DECLARED_SECRETS:
                declared += _ADD_MASK_COMMAND.findall(line.text)
        # If one secret contains another, the longer one must be masked first.
        return cls(tuple(sorted({*declared, *key_lines}, key=len, reverse=True)))

    def mask(self, text: str) -> str:
        """Return one line of text with `***` in place of each secret."""
        for value in self.values:
            text = text.replace(value, MASK)
        for pattern in _SECRET_PATTERNS:
            text = pattern.sub(rf"\g<keep>{MASK}", text)
        return text
