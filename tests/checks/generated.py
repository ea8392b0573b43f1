"""Files that are made from the policy and the report model. `make generated` writes them; a test keeps them current."""

import json

from checks.model.report import Report
from checks.steps.lint import pull_request_template
from checks.steps.settings import read_settings
from checks.steps.workflows import Origin, workflows
from tests.checks.repo import ROOT


def generated():
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **Report.model_json_schema()}
    settings = read_settings(ROOT, None)
    return {
        **workflows(settings, settings.repository, Origin(), "make install"),
        ".github/pull_request_template.md": pull_request_template(settings),
        "docs/report.schema.json": json.dumps(schema, indent=1) + "\n",
    }


if __name__ == "__main__":
    for name, text in generated().items():
        (ROOT / name).write_text(text)
