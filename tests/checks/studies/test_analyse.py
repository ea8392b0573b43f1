"""Commits that the projects' maintainers merged, in which `analyse` should find no error."""

import pytest

pytestmark = pytest.mark.full
COMMITS = 25


def test_merged_commits_get_no_error(public):
    (public.path / ".git/info/exclude").write_text("/checks.toml\n")
    public.write({"checks.toml": ""})  # without a policy nothing could be an error
    errors = []
    for commit in public.git("rev-list", "--first-parent", f"-{COMMITS}", public.fixes[0]["sha"]).split():
        public.check_out(commit)
        (body := public.folder / "body.md").write_text(public.git("log", "--format=%b", f"{commit}^..{commit}"))
        result = public.analyse(
            "--base", f"{commit}^", "--skip", "lint", "--body-file", body, "--python", public.python
        )
        for finding in result["findings"]:
            print(
                "\nANALYSE",
                public.name,
                commit[:7],
                *(finding[key] for key in ("level", "rule", "path", "line", "message")),
            )
            errors += [finding] * (finding["level"] == "error")
    assert errors == []
