"""Formats an `Explanation`. In every format, what is quoted from the log stays text and cannot become markup."""

from checks.core.formats import Format
from checks.core.report import Finding, Report
from checks.explain.explanation import NO_FAILURE, Explanation
from checks.report import html, markdown, sarif, text
from checks.report.templates import Templates
from checks.report.view import UNPRINTABLE


def render_explanation(explanation: Explanation, log_path: str, output_format: Format, templates: Templates) -> str:
    """Return the explanation in `output_format`. Only SARIF uses `log_path`, as the location of its result."""
    variables = _template_variables(explanation, templates)
    match output_format:
        case "json":
            return explanation.model_dump_json(indent=2) + "\n"
        case "sarif":
            return sarif.render(_as_report(explanation, log_path), templates)
        case "text":
            return templates.render("explain.txt.j2", text.escaped, text.FILTERS, **variables)
        case "markdown":
            return templates.render("explain.md.j2", markdown.escaped, markdown.FILTERS, **variables)
        case "html":
            return templates.render("explain.html.j2", None, {"prose": html.prose}, **variables)


def _template_variables(explanation: Explanation, templates: Templates) -> dict[str, object]:
    """Return what the `explain.*.j2` templates can use. Users override those templates, so these names are public."""
    say = templates.say
    excerpt = explanation.excerpt
    lines = []
    if excerpt.start:  # the excerpt of an empty log starts at 0
        lines = UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", excerpt.text).split("\n")
    return {
        "explanation": explanation,
        "failed": explanation.kind != NO_FAILURE,
        # The number and the text of each line of the excerpt.
        "lines": list(enumerate(lines, excerpt.start)),
        # A sentence that says whether a rerun can help.
        "outlook": say("explain.rerun" if explanation.rerun else "explain.no-rerun"),
        # A caption for the excerpt, such as "Lines 5 to 24".
        "span": say("explain.lines", start=excerpt.start, end=excerpt.end, count=len(lines)),
    }


def _as_report(explanation: Explanation, log_path: str) -> Report:
    """Return a report whose only finding is the cause, because the SARIF renderer takes a report."""
    if explanation.kind == NO_FAILURE:
        return Report(verdict="pass")
    finding = Finding(
        rule=explanation.kind,
        level="error",
        message=f"{explanation.cause}.",
        fix=explanation.advice,
        path=log_path,
        line=explanation.line,
    )
    return Report(verdict="fail", findings=[finding])
