"""Names in a description that are not in the code."""

from checks.steps.analyse.description_symbols import review_symbols


def test_only_the_nearest_name_is_offered():
    (seen,) = review_symbols({"layerid": True}, {"layer_id", "layer_ids"})
    assert seen.facts["near"] == "layer_id"
