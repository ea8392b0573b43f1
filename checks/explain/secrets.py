"""Masks what looks like a secret. A CI system masks only those that it was told of."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from checks.explain.log_line import LogLine

MASK = "***"

_NAME = (
    r"(?:password|passwd|passphrase|[_-]pwd|[_-]pass|secret|token|credentials?|[_-]auth|[_-]pat|[_-]sk"
    r"|(?:api|access|secret|private|account|signing|encryption|license|deploy|transfer|master|app)[_-]?key)"
    r"(?:[_-]?(?:base|value))?"
)
_VALUE = r"""(?:"[^"]+"|'[^']+'|["']?[^\s"'&]+)"""
# In each, the first group stays and the rest of the match is masked.
_SECRETS = tuple(
    map(
        re.compile,
        (
            r"(::add-mask::).+",
            r"(-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----).+",
            r"(://[^\s/:@]*:)[^\s/]+(?=@)",
            r"(://)[\w-]{20,}(?=@)",
            r"(?i)((?:authorization|cookie)[\"']?\s?[:=]\s*[\"']?(?:(?:bearer|basic|token) )?)[^\"']{4,}",
            r"(?i)(\bbearer )(?=[\w.~+/-]*\d)[\w.~+/=-]{8,}",
            rf"(?i)({_NAME}=)(?!=){_VALUE}",
            rf"(?i)({_NAME}[\"']?\s?(?::|=>?)\s*)(?:\"[^\"]{{4,}}\"|'[^']{{4,}}')",
            # After a colon, only what is no word: `Unexpected token: name` is an error worth reading.
            rf"(?i)({_NAME}\s?[:=]\s*)(?=[^\s\"']*\d)[^\s\"':][^\s\"']{{5,}}",
            r"((?:(?i:password|passwd|passphrase)|_(?:SECRET|TOKEN|KEY)): +)\S+$",
            rf"(?i)(--[a-z-]{{0,30}}?{_NAME} +)(?!-){_VALUE}",
            r"(\b[A-Z][A-Z0-9_]{0,60}_KEY=)\S{8,}",
            r"(?i)([?&](?:sig|signature|x-amz-signature|x-goog-signature|key|code)=)[^\s&\"']{8,}",
            r"((?: -u| --user) [^\s:]+:)(?!\d+\b)\S+",
            r"(\b(?:login|sshpass)\b.{0,200}? -p ?)\S+",
            r"(hooks\.slack\.com/services/|discord\.com/api/webhooks/)\S+",
            r"()(?<![A-Za-z0-9])(?:gh[pousr]_|github_pat_|glpat-|glrt-|xox[abeprs]-|npm_(?=[A-Za-z0-9]{30})|pypi-Ag"
            r"|hf_(?=[A-Za-z0-9]{30})|dckr_pat_|[sr]k_(?:live|test)_|sk-|AIza|ya29\.)[\w-]{16,}",
            r"()\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",
            r"()(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}(?:\.[\w-]*)?",
        ),
    )
)
_KEY_BEGINS = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----")
_KEY_BODY = re.compile(r"(?<![A-Za-z0-9+/=])[A-Za-z0-9+/=]{4,}$")
_KEY_LINES = 120  # an 8192-bit key has 100
_DECLARED = re.compile(r"::add-mask::(\S.{3,})")
_MOST_DECLARED = 200


@dataclass(frozen=True)
class Secrets:
    """Those that only the rest of the log gives away."""

    known: tuple[str, ...]

    @classmethod
    def of(cls, lines: Iterable[LogLine]) -> "Secrets":
        declared: list[str] = []
        bodies: list[str] = []
        key_until = 0
        for line in lines:
            if "-----" in line.text:
                opens = _KEY_BEGINS.search(line.text) and "-----END" not in line.text
                key_until = line.number + _KEY_LINES if opens else 0
            elif line.number <= key_until and (body := _KEY_BODY.search(line.text)):
                if len(body[0]) >= 40 or (bodies and len(bodies[-1]) >= 40):
                    bodies.append(body[0])
            elif "::add-mask::" in line.text and len(declared) < _MOST_DECLARED:
                declared += _DECLARED.findall(line.text)
        return cls(tuple(sorted({*declared, *bodies}, key=len, reverse=True)))

    def mask(self, text: str) -> str:
        for secret in self.known:
            text = text.replace(secret, MASK)
        for pattern in _SECRETS:
            text = pattern.sub(rf"\1{MASK}", text)
        return text
