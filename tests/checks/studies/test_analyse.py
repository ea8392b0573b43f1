"""Runs `analyse` on commits of public projects. Their maintainers merged them, so it should find no error."""

import pytest

pytestmark = pytest.mark.full
NUM_COMMITS = 25


def test_merged_commits_get_no_error(public):
    (public.path / ".git/info/exclude").write_text("/checks.toml\n")
    public.write({"checks.toml": ""})  # without a policy nothing could be an error
    errors = []
    for commit in public.git("rev-list", "--first-parent", f"-{NUM_COMMITS}", public.fixes[0]["sha"]).split():
        public.check_out(commit)
        body = public.folder / "body.md"
        body.write_text(public.git("log", "--format=%b", f"{commit}^..{commit}"))
        options = ["--base", f"{commit}^", "--skip", "lint", "--body-file", body, "--python", public.python]
        for finding in public.analyse(*options)["findings"]:
            fields = [finding[key] for key in ("level", "rule", "path", "line", "message")]
            print("\nANALYSE", public.name, commit[:7], *fields)
            if finding["level"] == "error":
                errors.append(finding)
    assert errors == []
