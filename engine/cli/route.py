"""`engine route`: one address in front of several servers."""

import asyncio
from argparse import Namespace

from engine.cli.serving_flags import http_settings
from engine.server.router.routing import route
from engine.spec.errors import check_number


def run(arguments: Namespace) -> None:
    interval = check_number("--health-interval", arguments.health_interval, 0, above=True)
    asyncio.run(route(arguments.replica, http_settings(arguments), interval))
