"""Tests the search for a library that was built from the working tree and installed."""

import json

import pytest

from checks.steps.measure.existing_build import find_installed_library


@pytest.mark.parametrize(
    ("origin", "file", "expected"),
    [
        ("my project", "fast/core.abi3.so", "fast/core.abi3.so"),
        ("my project/bindings", "fast/core.so", "fast/core.so"),
        ("my project", "fast/core.py", None),
        ("another project", "fast/core.so", None),
        (None, "fast/core.so", None),  # a package from an index has no direct_url.json
    ],
)
def test_only_a_library_from_the_working_tree_counts(tmp_path, origin, file, expected):
    packages = tmp_path / "site-packages"
    records = packages / "fast-1.0.dist-info"
    records.mkdir(parents=True)
    (packages / "fast").mkdir()
    (packages / file).touch()
    (records / "RECORD").write_text(f"{file},,\n")
    if origin:
        (records / "direct_url.json").write_text(json.dumps({"url": (tmp_path / origin).as_uri(), "dir_info": {}}))
    assert find_installed_library(tmp_path / "my project", [packages]) == expected
