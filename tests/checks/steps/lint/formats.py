"""Description formats and helpers that several test files share."""

from checks.config.policy_file import parse_policy
from checks.core.markdown_document import parse_markdown
from checks.steps.lint.description_format import DescriptionFormat
from checks.steps.lint.policy import DescriptionPolicy
from checks.steps.lint.suggestion import ChangeSummary, suggest_description
from tests.checks.explain.logs import words

TEMPLATE = "## Usage\n- [ ] Not of the checklist\n## Checklist\n- [ ] Add unit tests.\n  Say why not.\n- [ ] Be kind.\n"
FASTDEPLOY_FORMAT = DescriptionFormat(parse_policy({"preset": "fastdeploy"}).description, [parse_markdown(TEMPLATE)])


def format_of_template(template):
    return DescriptionFormat(DescriptionPolicy(), [parse_markdown(template)])


def suggested(text, expected=FASTDEPLOY_FORMAT, **known_facts):
    change = ChangeSummary([], known_facts, needs_accuracy_results=False)
    return suggest_description(expected, parse_markdown(text), change, words())
