"""Names in a description that are not in the code."""

from checks.steps.analyse.description_symbols import report_unknown_symbols


def test_only_the_nearest_name_is_offered():
    (seen,) = report_unknown_symbols({"layerid": True}, {"layer_id", "layer_ids"})
    assert seen.facts["near"] == "layer_id"
