"""The pull requests that the title of a cherry-pick cites."""


def test_a_release_pull_requests_original_must_really_be_merged(github):
    github.commit_to_branch({}, "release/2.6")
    original = github.open_pull_request()
    pick = github.open_pull_request(title="[Cherry-Pick][OP] Swap (#99)", base="release/2.6")
    assert "99, which is not a pull request" in github.post(pick).findings("title-original")[0]["message"]
    pick["title"] = "[Cherry-Pick][OP] Swap for #99 (#1)"
    assert "1, which is not merged" in github.post(pick).findings("title-original")[0]["message"]
    github.merge(original)
    assert github.post(pick).code == 0
