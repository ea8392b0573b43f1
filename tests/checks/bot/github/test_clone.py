"""The bot reads a pull request's files only as data."""


def test_nothing_of_the_pull_request_runs_and_none_of_its_symbolic_links_is_followed(github, tmp_path):
    secret = tmp_path / "secret.toml"
    (secret).write_text("hunter2 = = 1")
    trap = f"open({str(tmp_path / 'ran')!r}, 'w')\n"
    pull_request = github.open_pull_request(
        dict.fromkeys(["conftest.py", "sitecustomize.py", "setup.py", "checks/__init__.py"], trap)
    )
    (github.clone.path / "tox.ini").symlink_to(secret)
    github.push(pull_request, {})
    result = github.post(pull_request)
    assert "tox.ini" in result.findings("run-stopped")[0]["message"]
    assert "hunter2" not in result.out
    assert not (tmp_path / "ran").exists()
