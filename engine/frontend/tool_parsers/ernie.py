"""ERNIE-4.5's format. Calls are written as in Hermes, and an answer in words stands within `<response>` tags."""

from dataclasses import replace

from engine.frontend.markers import RESPONSE
from engine.frontend.tool_parsers.hermes import HERMES

ERNIE = replace(
    HERMES,
    name="ernie",
    aliases=("ernie45", "ernie_x1", "ernie-x1"),
    matches_template=lambda source: HERMES.matches_template(source) and RESPONSE.open in source,
    separator="\n\n",
    content_tags=RESPONSE,
)
