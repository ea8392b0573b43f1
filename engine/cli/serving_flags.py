"""The command lines of `engine serve` and `engine route`."""

import os
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable
from dataclasses import fields
from typing import Any, get_args

from engine.cli.values import origins, quantity
from engine.config import EngineError
from engine.config.budget import Role
from engine.frontend.tool_parsers.formats import TOOL_FORMATS
from engine.server.settings import DisaggregationSettings, HttpSettings, ModelSettings

# What vLLM and FastDeploy call the same parsers.
_ERNIE = ("ernie45", "ernie_x1", "ernie-x1")
_TOOL_PARSERS = dict.fromkeys(_ERNIE, "ernie")
_REASONING_PARSERS = dict.fromkeys(("deepseek_r1", "qwen3", "glm45", *_ERNIE), "think")


def add_serve_flags(serve: ArgumentParser) -> None:
    _add_http(serve)
    add = serve.add_argument_group("API", argument_default=SUPPRESS).add_argument
    add("--served-model-name", nargs="+", metavar="NAME", help="what clients call the model; MODEL by default")
    add("--chat-template", metavar="FILE", help="a Jinja file, in place of the checkpoint's")
    by_template = "auto, the default, goes by the chat template"
    add("--tool-call-parser", type=_or(_TOOL_PARSERS), choices=("auto", *TOOL_FORMATS), help=by_template)
    add("--reasoning-parser", type=_or(_REASONING_PARSERS), choices=("auto", "think", "none"), help=by_template)
    waiting = f"sequences that may wait beyond --max-num-seqs; {ModelSettings.max_queue_length} by default"
    add("--max-queue-length", type=int, metavar="N", help=waiting)
    add = serve.add_argument_group("prefill/decode split", argument_default=SUPPRESS).add_argument
    add("--splitwise-role", choices=get_args(Role), help="mixed, the default, is a whole server")
    add("--kv-transfer-key", metavar="KEY", help="the same on every node; $ENGINE_KV_TRANSFER_KEY by default")
    reached = "where decode nodes reach this prefill node; by default as the router does"
    add("--kv-transfer-host", metavar="NAME", help=reached)
    add("--kv-transfer-port", type=int, metavar="N", help="of a prefill node; a free one by default")
    silent = f"seconds that the other node may be silent; {DisaggregationSettings.kv_transfer_timeout} by default"
    add("--kv-transfer-timeout", type=float, metavar="S", help=silent)


def add_route_flags(route: ArgumentParser) -> None:
    for name, kind in ("replica", "whole servers"), ("prefill", "prefill nodes"), ("decode", "decode nodes"):
        route.add_argument(f"--{name}", nargs="+", action="extend", metavar="URL", help=f"{kind}; may be repeated")
    route.add_argument("--health-interval", type=float, default=2, metavar="S", help="between probes; 2 s by default")
    _add_http(route)


def http_settings(arguments: Namespace) -> HttpSettings:
    chosen = given(arguments, HttpSettings) | _key(arguments, "api_key")
    chosen["allowed_origins"] = [origin for listed in chosen.get("allowed_origins", ()) for origin in listed]
    return HttpSettings(**chosen)


def disaggregation_settings(arguments: Namespace) -> DisaggregationSettings:
    return DisaggregationSettings(**given(arguments, DisaggregationSettings) | _key(arguments, "kv_transfer_key"))


def given(arguments: Namespace, settings: Any) -> dict[str, Any]:
    return {field.name: vars(arguments)[field.name] for field in fields(settings) if field.name in arguments}


def _key(arguments: Namespace, name: str) -> dict[str, Any]:
    flag, variable = "--" + name.replace("_", "-"), f"ENGINE_{name.upper()}"
    if (key := vars(arguments).get(name, os.environ.get(variable))) is None:
        return {}
    if not ((key := key.strip()) and key.isascii() and key.isprintable()):
        raise EngineError(f"the key from {flag} or {variable} is empty or is not printable ASCII")
    return {name: key}


def _add_http(command: ArgumentParser) -> None:
    group = command.add_argument_group("HTTP", argument_default=SUPPRESS)

    def add(name: str, kind: Callable[[str], object], metavar: str, about: str) -> None:
        default = getattr(HttpSettings, name.replace("-", "_"))
        group.add_argument(f"--{name}", type=kind, metavar=metavar, help=f"{about}; {default} by default")

    add("host", str, "ADDRESS", "0.0.0.0 opens it to the network")
    add("port", int, "N", "0 takes a free one")
    group.add_argument("--api-key", metavar="KEY", help="guards all but /health; $ENGINE_API_KEY by default")
    pages = "web pages that may call it, such as https://example.com, or *; a JSON list works too"
    group.add_argument("--allowed-origins", nargs="+", type=origins, metavar="ORIGIN", help=pages)
    add("max-body-bytes", quantity, "N", "of a request")
    add("request-timeout", float, "S", "seconds from a request's arrival to its last byte")
    add("shutdown-timeout", float, "S", "seconds that open requests have after SIGTERM")
    group.add_argument("--access-log", action=BooleanOptionalAction, help="a line for each request; on by default")
    group.add_argument("--enable-log-requests", action="store_true", help="log bodies too, prompts and all")


def _or(aliases: dict[str, str]) -> Callable[[str], str]:
    return lambda name: aliases.get(name, name)
