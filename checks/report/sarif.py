"""Renders a report's findings as SARIF 2.1.0, the format that GitHub code scanning reads."""

import json
from typing import Any
from urllib.parse import quote

from checks.core.report import Finding, Report
from checks.report.templates import Templates


def render(report: Report, templates: Templates) -> str:
    from importlib.metadata import version  # slow to import, and no other format needs it

    advice_by_rule = {finding.rule: finding.fix for finding in report.findings}
    rules = []
    for rule_id, advice in advice_by_rule.items():
        rules.append({"id": rule_id, "shortDescription": {"text": rule_id}, "help": {"text": advice or rule_id}})

    # GitHub rejects a result that has no location, so a finding about the whole change is put on its first file.
    default_path = next((file.path for file in report.files if file.status != "deleted"), ".")
    run = {
        "tool": {"driver": {"name": "checks", "version": version("paddock"), "rules": rules}},
        "invocations": [{"executionSuccessful": report.verdict != "incomplete"}],
        "results": [_result(finding, default_path) for finding in report.findings],
        "properties": {"verdict": report.verdict},
    }
    log = {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}
    return json.dumps(log, indent=2, ensure_ascii=False) + "\n"


def _result(finding: Finding, default_path: str) -> dict[str, Any]:
    location = {
        "artifactLocation": {"uri": quote(finding.path or default_path), "uriBaseId": "%SRCROOT%"},
        "region": {"startLine": finding.line or 1},
    }
    text = f"{finding.message} {finding.fix}" if finding.fix else finding.message
    return {
        "ruleId": finding.rule,
        "level": finding.level,
        "message": {"text": text.replace("](", "\\](")},  # SARIF would read `[text](url)` as a link
        "locations": [{"physicalLocation": location}],
    }
