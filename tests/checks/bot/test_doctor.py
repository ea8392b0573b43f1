"""`checks doctor`."""

from tests.checks.bot.sample_repository import POLICY, TESTS_WORKFLOW_FILE
from tests.checks.repo import ROOT

GPU = "suites.add.hardware = { label = 'gpu', cards = 2 }\nhardware.gpu.runners = ['self-hosted', 'gpu-{cards}']\n"


def runner(status, *labels):
    return {"status": status, "labels": [{"name": label} for label in labels]}


def test_each_wrong_setting_gets_advice_which_goes_away_once_it_is_followed(github):
    github.commit_to_branch({"checks.toml": None}, "release/1.0")
    github.commit_to_branch(TESTS_WORKFLOW_FILE | {"checks.toml": POLICY + GPU})
    github.install_workflows("checks-tests.yml")
    github.workflows["checks-tests.yml"]["state"] = "disabled_manually"
    github.required_checks = ["suite add"]
    github.settings = {
        "actions/permissions": {"enabled": True, "allowed_actions": "local_only"},
        "actions/permissions/workflow": {"default_workflow_permissions": "write"},
        "actions/permissions/fork-pr-contributor-approval": {"approval_policy": "first_time_contributors"},
        "environments/checks-fork-hardware": {"protection_rules": [{"type": "wait_timer"}]},
        "actions/runners": {"runners": [runner("offline", "self-hosted", "gpu-2"), runner("online", "self-hosted")]},
    }
    result = github.cli("doctor", token="personal")
    assert (result.code, result.out.count("✗"), result.out.count("✓"), github.writes) == (1, 6, 0, [])
    assert "`release/1.0` lacks `checks.toml`, `.github/workflows/checks-tests.yml`" in result.out
    assert "online with the labels `self-hosted`, `gpu-2`" in result.out

    github.commit_to_branch(TESTS_WORKFLOW_FILE | {"checks.toml": POLICY}, "release/1.0")
    github.install_workflows("checks-tests.yml")
    github.required_checks, github.ruleset = [], [{"context": "checks"}]
    github.settings = {
        "actions/permissions": {"enabled": True, "allowed_actions": "all"},
        "actions/permissions/workflow": {"default_workflow_permissions": "read"},
        "actions/permissions/fork-pr-contributor-approval": {"approval_policy": "all_external_contributors"},
        "environments/checks-fork-hardware": {"protection_rules": [{"type": "required_reviewers"}]},
        "actions/runners": {"runners": [runner("online", "self-hosted", "Linux", "GPU-2")]},
    }
    result = github.cli("doctor", token="personal")
    assert (result.code, result.out.count("✓")) == (0, 7)


def test_a_team_among_the_code_owners_needs_an_app(github_with_tests):
    github = github_with_tests
    policy = POLICY + "approvals = [{name = 'This file', reviewers = 'CODEOWNERS'}]"
    github.commit_to_branch(
        {"checks.toml": policy, "CODEOWNERS": "* @acme/core", ".github/workflows/checks-bot.yml": ""}
    )
    github.teams["core"] = ["expert"]
    github.settings = {"actions/secrets": {"secrets": []}, "actions/organization-secrets": {"secrets": []}}
    assert "✗ Teams" in github.cli("doctor", token="personal").out
    github.settings["actions/organization-secrets"]["secrets"].append({"name": "CHECKS_APP_KEY"})
    assert "✓ Teams" in github.cli("doctor", token="personal").out


def test_a_setting_that_the_token_cannot_read_is_not_called_good(github_with_tests):
    github_with_tests.install_workflows("checks-tests.yml")
    result = github_with_tests.cli("doctor")
    assert "? The permissions of GitHub Actions" in result.out
    assert result.out in (ROOT / "docs/bot.md").read_text()
    github_with_tests.required_checks = ["checks"]
    assert github_with_tests.cli("doctor").code == 2
