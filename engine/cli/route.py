"""`engine route` puts one address in front of several servers."""

import asyncio
from argparse import Namespace

from engine.cli.serving_flags import http_settings
from engine.config.errors import EngineError, check_number
from engine.server.router.app import route
from engine.server.router.pool import Pool


def run(arguments: Namespace) -> None:
    health_interval = check_number("--health-interval", arguments.health_interval, 0, exclusive_minimum=True)
    pool, prefill_pool = create_pools(arguments)
    asyncio.run(route(pool, prefill_pool, http_settings(arguments), health_interval))


def create_pools(arguments: Namespace) -> tuple[Pool, Pool | None]:
    """Returns the servers that answer requests, and the prefill nodes if those servers are decode nodes."""
    if arguments.replica and not (arguments.prefill or arguments.decode):
        return Pool(arguments.replica), None
    if arguments.replica or not (arguments.prefill and arguments.decode):
        raise EngineError("give either --replica, or both --prefill and --decode")

    decode_pool = Pool(arguments.decode, "decode")
    prefill_pool = Pool(arguments.prefill, "prefill")
    decode_urls = {node.url for node in decode_pool.replicas}
    for node in prefill_pool.replicas:
        if node.url in decode_urls:
            raise EngineError(f"{node.url} is given as --prefill and as --decode; a node has one role")
    return decode_pool, prefill_pool
