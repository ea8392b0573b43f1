"""Agreements, apart from GitHub."""

from checks.model.change import Commit
from checks.rules.gates import not_signed_off


def test_a_sign_off_matches_its_authors_address_in_any_case():
    assert not_signed_off([Commit("1", "Test@Example.com", "One", "Signed-off-by: Test <test@example.COM>")]) == []
