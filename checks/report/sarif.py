"""The findings as SARIF 2.1.0."""

import json
from typing import Any
from urllib.parse import quote

from checks.core.report import Finding, Report
from checks.report.templates import Templates


def render(report: Report, templates: Templates) -> str:
    from importlib.metadata import version  # slow to import, and no other format needs it

    rules = {finding.rule: finding for finding in report.findings}
    # GitHub rejects a result with no place, so one about the whole change is put on its first file.
    anywhere = next((file.path for file in report.files if file.status != "deleted"), ".")
    driver = {
        "name": "checks",
        "version": version("paddock"),
        "rules": [
            {"id": rule, "shortDescription": {"text": rule}, "help": {"text": finding.fix or rule}}
            for rule, finding in rules.items()
        ],
    }
    run = {
        "tool": {"driver": driver},
        "invocations": [{"executionSuccessful": report.verdict != "incomplete"}],
        "results": [_result(finding, anywhere) for finding in report.findings],
        "properties": {"verdict": report.verdict},
    }
    log = {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}
    return json.dumps(log, indent=2, ensure_ascii=False) + "\n"


def _result(finding: Finding, anywhere: str) -> dict[str, Any]:
    place = {
        "artifactLocation": {"uri": quote(finding.path or anywhere), "uriBaseId": "%SRCROOT%"},
        "region": {"startLine": finding.line or 1},
    }
    text = " ".join(filter(None, [finding.message, finding.fix])).replace("](", "\\](")  # or it would be a link
    return {
        "ruleId": finding.rule,
        "level": finding.level,
        "message": {"text": text},
        "locations": [{"physicalLocation": place}],
    }
