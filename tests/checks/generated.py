"""Files that are made from the policy and the report model. `make generated` writes them; a test keeps them current."""

import ast
import inspect
import json
from itertools import pairwise

from checks.config.settings import read_settings
from checks.core import report
from checks.init.origin import Origin
from checks.init.workflows import render_workflows
from checks.steps.lint.review import pull_request_template
from tests.checks.repo import ROOT


def generated():
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **report.Report.model_json_schema()}
    # Pydantic could read these itself, but only by parsing the source at every start.
    for part in ast.parse(inspect.getsource(report)).body:
        for field, below in pairwise(part.body if isinstance(part, ast.ClassDef) else ()):
            if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
                schema["$defs"].get(part.name, schema)["properties"][field.target.id]["description"] = below.value.value
    settings = read_settings(ROOT, None)
    return {
        **render_workflows(settings, settings.repository, Origin(), "3.12", "make install"),
        ".github/pull_request_template.md": pull_request_template(settings),
        "docs/report.schema.json": json.dumps(schema, indent=1) + "\n",
    }


if __name__ == "__main__":
    for name, text in generated().items():
        (ROOT / name).write_text(text)
