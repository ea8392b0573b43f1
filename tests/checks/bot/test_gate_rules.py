"""Agreements, apart from GitHub."""

from checks.bot.gates.agreement import commits_without_sign_off
from checks.core.change import Commit


def test_a_sign_off_matches_its_authors_address_in_any_case():
    assert (
        commits_without_sign_off([Commit("1", "Test@Example.com", "One", "Signed-off-by: Test <test@example.COM>")])
        == []
    )
