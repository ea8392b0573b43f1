"""An `Explanation` in each format. What is quoted from the log stays text in all of them."""

from checks.core.formats import Format
from checks.core.report import Finding, Report
from checks.explain.explanation import NO_FAILURE, Explanation
from checks.report import html, markdown, sarif, text
from checks.report.templates import Templates
from checks.report.view import UNPRINTABLE


def render(explanation: Explanation, log: str, form: Format, templates: Templates) -> str:
    """`log` names the file, for SARIF."""
    excerpt = explanation.excerpt
    quoted = UNPRINTABLE.sub("\ufffd", excerpt.text).split("\n") if excerpt.start else []
    context = {
        "explanation": explanation,
        "failed": explanation.kind != NO_FAILURE,
        "lines": list(enumerate(quoted, excerpt.start)),
        "outlook": templates.say("explain.rerun" if explanation.rerun else "explain.no-rerun"),
        "span": templates.say("explain.lines", start=excerpt.start, end=excerpt.end, count=len(quoted)),
    }
    match form:
        case "json":
            return explanation.model_dump_json(indent=2) + "\n"
        case "sarif":
            return sarif.render(_as_report(explanation, log), templates)
        case "text":
            return templates.render("explain.txt.j2", text.escaped, text.FILTERS, **context)
        case "markdown":
            return templates.render("explain.md.j2", markdown.escaped, markdown.FILTERS, **context)
        case "html":
            return templates.render("explain.html.j2", None, {"prose": html.prose}, **context)


def _as_report(explanation: Explanation, log: str) -> Report:
    if explanation.kind == NO_FAILURE:
        return Report(verdict="pass")
    cause, advice = f"{explanation.cause}.", explanation.advice
    finding = Finding(rule=explanation.kind, level="error", message=cause, fix=advice, path=log, line=explanation.line)
    return Report(verdict="fail", findings=[finding])
