"""The flags of `engine serve` and `engine route`, and the settings that they give."""

import os
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import fields
from itertools import chain
from typing import Any, get_args

from engine.cli.values import given_values, origins
from engine.config import EngineError
from engine.config.budget import Role
from engine.config.flags import flag_name, json_value, quantity
from engine.frontend.tool_parsers import TOOL_FORMATS
from engine.server.settings import LOG_LEVELS, DisaggregationSettings, HttpSettings, ModelSettings

# These are vLLM's and FastDeploy's names for the parsers of reasoning content that `think` covers.
_THINK_PARSER_ALIASES = (
    *("deepseek_r1", "deepseek_v3", "ernie45", "ernie_x1", "ernie-x1", "glm45", "glm47"),
    *("kimi_k2", "mistral", "nemotron_v3", "openai_gptoss", "qwen3"),
)


_REASONING_PARSERS = ("auto", "think", "none")

# These are vLLM's switches for what this server always does, or never does. They are accepted, and have no effect.
_NO_OP_SWITCHES = (
    "--disable-fastapi-docs",
    "--disable-log-requests",
    "--enable-auto-tool-choice",
    "--enable-prompt-tokens-details",
    "--enable-reasoning",
    "--enable-request-id-headers",
    "--enable-tokenizer-info-endpoint",
)


def add_serve_flags(serve: ArgumentParser) -> None:
    serve.add_argument("--model", dest="model_flag", metavar="MODEL", help="another way to give MODEL")
    serve.add_argument(
        "--config", metavar="FILE", help="a YAML file of flags, such as `port: 8001`; the command line overrides it"
    )
    for flag in _NO_OP_SWITCHES:
        serve.add_argument(flag, action="store_true", help=SUPPRESS)
    _add_http_flags(serve)
    _add_api_flags(serve)
    _add_disaggregation_flags(serve)


def add_route_flags(route: ArgumentParser) -> None:
    url_list: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "URL"}
    route.add_argument("--replica", **url_list, help="the servers to balance requests over; may be repeated")
    route.add_argument("--prefill", **url_list, help="servers started with --splitwise-role prefill; may be repeated")
    route.add_argument("--decode", **url_list, help="servers started with --splitwise-role decode; may be repeated")
    route.add_argument(
        "--health-interval",
        type=float,
        default=2,
        metavar="S",
        help="seconds between two probes of each server's /health (default: 2)",
    )
    _add_http_flags(route)


def find_parser_problems(arguments: Namespace) -> list[str]:
    """Returns a message for each of --tool-call-parser and --reasoning-parser that names no parser."""
    choices_by_name = {"tool_call_parser": ("auto", *TOOL_FORMATS), "reasoning_parser": _REASONING_PARSERS}
    problems = []
    for name, value in given_values(arguments, choices_by_name).items():
        if value not in choices_by_name[name]:
            problems.append(f"{flag_name(name)} is {value!r}; expected one of {', '.join(choices_by_name[name])}")
    return problems


def http_settings(arguments: Namespace) -> HttpSettings:
    values = given_fields(arguments, HttpSettings)
    # A deployment that relies on vLLM's variable must not come up without a key.
    values["api_key"] = _secret_key(arguments, "api_key") or _secret_key(arguments, "api_key", prefix="VLLM")
    values["allowed_origins"] = list(chain.from_iterable(values.get("allowed_origins", ())))
    return HttpSettings(**values)


def disaggregation_settings(arguments: Namespace) -> DisaggregationSettings:
    values = given_fields(arguments, DisaggregationSettings)
    values["kv_transfer_key"] = _secret_key(arguments, "kv_transfer_key")
    return DisaggregationSettings(**values)


def given_fields(arguments: Namespace, settings_class: Any) -> dict[str, Any]:
    """Returns the values that the command line has given for the fields of a settings dataclass."""
    return given_values(arguments, [field.name for field in fields(settings_class)])


def _secret_key(arguments: Namespace, name: str, prefix: str = "ENGINE") -> str | None:
    """Returns a key from its flag, or else from its environment variable."""
    variable = f"{prefix}_{name.upper()}"
    key: str | None = vars(arguments).get(name, os.environ.get(variable))
    if key is None:
        return None
    key = key.strip()
    if not key or not key.isascii() or not key.isprintable():
        raise EngineError(f"the key from {flag_name(name)} or {variable} is empty or is not printable ASCII")
    return key


def _add_http_flags(command: ArgumentParser) -> None:
    group = command.add_argument_group("HTTP", argument_default=SUPPRESS)
    group.add_argument(
        "--host",
        metavar="ADDRESS",
        help=f"the address to listen on; 0.0.0.0 opens the server to the network (default: {HttpSettings.host})",
    )
    group.add_argument(
        "--port",
        type=int,
        metavar="N",
        help=f"the port to listen on; 0 takes a free one (default: {HttpSettings.port})",
    )
    group.add_argument(
        "--api-key",
        metavar="KEY",
        help="require this bearer token on every route but /health (default: $ENGINE_API_KEY, or no key)",
    )
    group.add_argument(
        "--allowed-origins",
        nargs="+",
        type=origins,
        metavar="ORIGIN",
        help="the origins that CORS allows, such as https://example.com or *; a JSON list works too (default: none)",
    )
    group.add_argument(
        "--max-body-bytes",
        type=quantity,
        metavar="N",
        help=f"the largest request body to accept (default: {HttpSettings.max_body_bytes})",
    )
    group.add_argument(
        "--request-timeout",
        type=float,
        metavar="S",
        help=f"abort a request this many seconds after it has arrived (default: {HttpSettings.request_timeout})",
    )
    group.add_argument(
        "--shutdown-timeout",
        type=float,
        metavar="S",
        help=f"seconds that open requests get to finish after SIGTERM (default: {HttpSettings.shutdown_timeout})",
    )
    group.add_argument("--access-log", action=BooleanOptionalAction, help="log a line for each request (default: on)")
    group.add_argument("--disable-uvicorn-access-log", dest="access_log", action="store_false", help=SUPPRESS)
    group.add_argument(
        "--enable-log-requests", action=BooleanOptionalAction, help="log request bodies too, prompts included"
    )
    group.add_argument(
        "--log-level",
        "--uvicorn-log-level",
        type=str.lower,
        choices=LOG_LEVELS,
        help=f"log only messages of this level and above (default: {HttpSettings.log_level})",
    )


def _add_api_flags(serve: ArgumentParser) -> None:
    group = serve.add_argument_group("API", argument_default=SUPPRESS)
    group.add_argument(
        "--served-model-name",
        nargs="+",
        metavar="NAME",
        help="the names by which clients ask for the model (default: MODEL)",
    )
    group.add_argument("--chat-template", metavar="FILE", help="a Jinja file to use in place of the model's template")
    group.add_argument(
        "--tool-call-parser",
        type=_tool_call_parser_name,
        metavar="{" + ",".join(["auto", *TOOL_FORMATS]) + "}",
        help="the format in which the model writes tool calls (default: auto, which reads it from the chat template)",
    )
    group.add_argument(
        "--reasoning-parser",
        type=_reasoning_parser_name,
        metavar="{" + ",".join(_REASONING_PARSERS) + "}",
        help="think returns the text within <think> tags as reasoning_content "
        "(default: auto, which does so if the chat template has those tags)",
    )
    group.add_argument(
        "--default-chat-template-kwargs",
        type=json_value,
        metavar="JSON",
        help='variables for the chat template that a request can override, such as {"enable_thinking": false}',
    )
    group.add_argument(
        "--response-store-bytes",
        type=quantity,
        metavar="N",
        help="the memory for the responses that /v1/responses keeps; 0 keeps none "
        f"(default: {ModelSettings.response_store_bytes})",
    )
    group.add_argument(
        "--weight-update-dir",
        metavar="DIR",
        help="let POST /v1/update_weights load new weights from any folder within this one (default: no such route)",
    )
    group.add_argument(
        "--lora-modules",
        nargs="+",
        action="extend",
        metavar="NAME=PATH",
        help="LoRA adapters in PEFT's format; a request picks one by giving NAME as its model (needs --enable-lora)",
    )
    group.add_argument(
        "--max-queue-length",
        type=int,
        metavar="N",
        help="how many sequences may wait for a place in the batch; further requests get a 429 "
        f"(default: {ModelSettings.max_queue_length})",
    )


def _add_disaggregation_flags(serve: ArgumentParser) -> None:
    group = serve.add_argument_group(
        "prefill/decode disaggregation",
        "Prefill nodes compute prompts, and send the KV cache to decode nodes. `engine route` stands in front of both.",
        argument_default=SUPPRESS,
    )
    group.add_argument(
        "--splitwise-role",
        choices=get_args(Role),
        help="this server's role (default: mixed, an ordinary server that does both prefill and decode)",
    )
    group.add_argument(
        "--kv-transfer-key",
        metavar="KEY",
        help="the secret that all nodes share; required unless they listen on loopback only "
        "(default: $ENGINE_KV_TRANSFER_KEY)",
    )
    group.add_argument(
        "--kv-transfer-host",
        metavar="NAME",
        help="the address at which decode nodes reach this prefill node (default: the one that the router uses)",
    )
    group.add_argument(
        "--kv-transfer-port",
        type=int,
        metavar="N",
        help="the port on which this prefill node listens for decode nodes (default: a free one)",
    )
    group.add_argument(
        "--kv-transfer-timeout",
        type=float,
        metavar="S",
        help="give up on a transfer if the other node is silent for this many seconds "
        f"(default: {DisaggregationSettings.kv_transfer_timeout})",
    )


def _tool_call_parser_name(name: str) -> str:
    for tool_format in TOOL_FORMATS.values():
        if name in tool_format.aliases:
            return tool_format.name
    return name


def _reasoning_parser_name(name: str) -> str:
    return "think" if name in _THINK_PARSER_ALIASES else name
