"""The policy's requirements, conflict markers and private keys."""

import base64
import json
import random

import pytest

from tests.checks.repo import CALC

CHANGELOG_RULE = '[[requirements]]\npaths = ["/calc/"]\nchanged = ["/CHANGELOG.md"]\n'
EDIT = {"calc/add.py": "def add(a, b):\n    return b + a\n"}
HEADER = "-----BEGIN {}PRIVATE KEY-----"
BODY = base64.encodebytes(random.Random(0).randbytes(200)).decode()


def check(repo, *options):
    return repo.checks("run", "--skip", "tests,lint", *options)


def test_a_change_to_the_source_needs_a_change_to_the_changelog(repo):
    repo.start(CALC | {"checks.toml": CHANGELOG_RULE, "CHANGELOG.md": "# Changes\n"})
    assert check(repo.write({"README.md": "Other\n"})).code == 0
    result = check(repo.write(EDIT))
    assert (result.code, result.rules()) == (1, [("requirement-unmet", "error")])
    assert (
        result["findings"][0]["message"]
        == "The policy requires a change to `/CHANGELOG.md`, because `calc/add.py` changed."
    )
    assert check(repo.write({"CHANGELOG.md": None})).code == 1
    assert check(repo.write({"CHANGELOG.md": "# Changes\n- Swapped\n"})).code == 0


def test_a_requirement_has_its_own_advice_and_waiver(repo, tmp_path):
    repo.start(CALC | {"checks.toml": CHANGELOG_RULE + "message = 'Add a line.'\nunless = '#trivial'\n"}).write(EDIT)
    assert check(repo)["findings"][0]["fix"] == "Add a line."
    assert check(repo, "--title", "Swap #trivial").code == 0
    (tmp_path / "body.md").write_text("<!-- Write #trivial to skip the changelog. -->\nIt swaps them.\n")
    assert check(repo, "--body-file", tmp_path / "body.md").code == 1


def test_the_markers_of_a_real_conflict_block_without_a_policy(calc):
    calc.commit({"README.md": "ours\n"})
    calc.git("switch", "-qc", "other", "main")
    calc.commit({"README.md": "theirs\n"})
    calc.git("switch", "-q", "work")
    with pytest.raises(AssertionError):
        calc.git("merge", "other")
    calc.commit()
    result = check(calc)
    assert [(f["rule"], f["level"], f["path"], f["line"]) for f in result["findings"]] == [
        ("requirement-conflict-marker", "error", "README.md", 1)
    ]
    assert check(calc.write({"checks.toml": 'allow.conflict-markers = "*.md"'})).code == 0


@pytest.mark.parametrize(
    "content",
    [
        HEADER.format("") + "\n" + BODY,
        (HEADER.format("OPENSSH ") + "\n" + BODY).replace("\n", "\r\n"),
        HEADER.format("RSA ") + "\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,00\n\n" + BODY,
        json.dumps({"private_key": HEADER.format("") + "\n" + BODY}),
    ],
    ids=["pkcs8", "crlf", "encrypted", "json"],
)
def test_a_private_key_blocks_and_stays_out_of_the_report(calc, content):
    calc.commit({"deploy/key.txt": content.encode()})
    result = check(calc)
    assert (result.code, result.rules()) == (1, [("requirement-private-key", "error")])
    assert BODY[:40] not in result.out + calc.cli("show", "--format", "html").out
    assert check(calc.write({"checks.toml": 'allow.private-keys = "/deploy/"'})).code == 0


def test_text_that_only_looks_like_markers_or_keys_passes(calc):
    calc.write(
        {
            "docs/a.rst": "Heading\n=======\n\n>>>>>>>>>> not a marker\n  <<<<<<< indented\n",
            "calc/pem.py": f'HEADER = "{HEADER.format("")}"\n\n\ndef is_key(text):\n    return HEADER in text\n',
            "docs/example.md": HEADER.format("") + "\n" + "X" * 64 + "\n",
            "cert.pem": "-----BEGIN CERTIFICATE-----\n" + BODY,
        }
    )
    assert check(calc).rules() == []


def test_markers_and_keys_are_found_in_the_other_forms_that_get_committed(repo):
    key = HEADER.format("") + "\n" + BODY
    conflict = "<<<<<<< HEAD\na\n=======\nb\n>>>>>>> main\n"
    repo.start({".gitattributes": "*.lock -diff\n*.key binary\n", "uv.lock": "a\n", "old.key": key})
    repo.write(
        {
            "uv.lock": "a\n" + conflict,
            "long.rst": conflict.replace("< ", "<<<< ").replace("> ", ">>>> "),
            "diff3.txt": "a\n||||||| 1234abc\nb\n",
            "new.key": key,
            "old.key": key + "A comment\n",
            "powershell.pem": key.encode("utf-16"),
            "kubeconfig": "user:\n  client-key-data: " + base64.b64encode(key.encode()).decode(),
        }
    )
    assert {(f["path"], f["line"], f["rule"].removeprefix("requirement-")) for f in check(repo)["findings"]} == {
        ("uv.lock", 2, "conflict-marker"),
        ("long.rst", 1, "conflict-marker"),
        ("diff3.txt", 2, "conflict-marker"),
        ("new.key", 1, "private-key"),
        ("powershell.pem", 1, "private-key"),
        ("kubeconfig", 2, "private-key"),
    }


def test_prompts_placeholders_links_and_certificates_are_no_alarm(calc):
    certificate = "-----BEGIN CERTIFICATE-----\n" + BODY
    link = "https://github.com/pyca/cryptography/blob/main/src/cryptography/hazmat/primitives/serialization/ssh.py"
    calc.write(
        {
            "prompt.txt": "<<<<<<< SEARCH\nold\n=======\nnew\n>>>>>>> REPLACE\n",
            "tls.md": HEADER.format("") + "\n...\n-----END PRIVATE KEY-----\n" + certificate,
            "calc/pem.py": f'HEADER = "{HEADER.format("")}"\n# {link}\n',
            "kubeconfig": "certificate-authority-data: " + base64.b64encode(certificate.encode()).decode(),
        }
    )
    assert check(calc).rules() == []


def test_moving_an_old_entry_does_not_meet_a_requirement(repo):
    repo.start(CALC | {"checks.toml": CHANGELOG_RULE.replace("CHANGELOG.md", "news/"), "news/1.md": "Old\n"})
    repo.git("mv", "news/1.md", "news/2.md")
    assert check(repo.write(EDIT)).rules() == [("requirement-unmet", "error")]
