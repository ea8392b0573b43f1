"""How a server or a router is set up, and its limits. Standard library only."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from engine.config.budget import DEFAULT_STEP_TIMEOUT, Role
from engine.config.errors import EngineError, check_integer, check_number

MAX_N = 128
MAX_CHOICES = 1024  # prompts times n
MAX_STOP_STRINGS = 32
MAX_STOP_CHARACTERS = 256
MAX_LISTED_TOKENS = 1024  # in logit_bias, and in stop_token_ids
MAX_TOOLS = 512
MAX_HELD_ENTRIES = 2_000_000  # tokens and logprobs of one request that its client has not been sent
REPORT_SECONDS = 1  # between the reports of a step loop that is idle
LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"
_HOST = r"[\w.-]{1,253}|[\da-fA-F]*:[\da-fA-F]*:[\w:.%]{0,60}"


@dataclass(frozen=True, kw_only=True)
class HttpSettings:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    allowed_origins: Sequence[str] = ()
    max_body_bytes: int = 8 << 20
    request_timeout: float = 3600
    shutdown_timeout: float = 30
    access_log: bool = True
    enable_log_requests: bool = False

    def __post_init__(self) -> None:
        check_integer("--port", self.port, 0, 65535)
        check_integer("--max-body-bytes", self.max_body_bytes, 1)
        check_number("--request-timeout", self.request_timeout, 0, above=True)
        check_number("--shutdown-timeout", self.shutdown_timeout, 0)


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    served_model_name: Sequence[str]
    chat_template: str | None = None  # its text
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"
    max_queue_length: int = 1024
    step_timeout: float = DEFAULT_STEP_TIMEOUT

    def __post_init__(self) -> None:
        check_integer("--max-queue-length", self.max_queue_length, 0)
        check_number("--step-timeout", self.step_timeout, 2 * REPORT_SECONDS)


@dataclass(frozen=True, kw_only=True)
class DisaggregationSettings:
    splitwise_role: Role = "mixed"
    kv_transfer_key: str | None = field(default=None, repr=False)
    kv_transfer_host: str | None = None
    kv_transfer_port: int = 0
    kv_transfer_timeout: float = 10

    def __post_init__(self) -> None:
        check_integer("--kv-transfer-port", self.kv_transfer_port, 0, 65535)
        check_number("--kv-transfer-timeout", self.kv_transfer_timeout, 2)  # a node speaks every second
        if self.kv_transfer_host is not None and not re.fullmatch(_HOST, self.kv_transfer_host, re.ASCII):
            raise EngineError(
                f"--kv-transfer-host is {self.kv_transfer_host!r}; expected a name or an IP address, with no port"
            )
        if self.splitwise_role != "prefill" and (self.kv_transfer_host or self.kv_transfer_port):
            raise EngineError(
                "--kv-transfer-host and --kv-transfer-port need --splitwise-role prefill: no other listens"
            )
