"""`engine route`: one address in front of several servers."""

import asyncio
from argparse import Namespace

from engine.cli.serving_flags import http_settings
from engine.config.errors import EngineError, check_number
from engine.server.router.app import route
from engine.server.router.pool import Pool


def run(arguments: Namespace) -> None:
    interval = check_number("--health-interval", arguments.health_interval, 0, above=True)
    asyncio.run(route(*pools(arguments), http_settings(arguments), interval))


def pools(arguments: Namespace) -> tuple[Pool, Pool | None]:
    if arguments.replica and not (arguments.prefill or arguments.decode):
        return Pool(arguments.replica), None
    if arguments.replica or not (arguments.prefill and arguments.decode):
        raise EngineError("give either --replica, or both --prefill and --decode")
    decode, prefill = Pool(arguments.decode, "decode"), Pool(arguments.prefill, "prefill")
    if both := {node.url for node in decode.replicas} & {node.url for node in prefill.replicas}:
        raise EngineError(f"{min(both)} is given as --prefill and as --decode; a node has one role")
    return decode, prefill
