"""The settings and limits of a server or a router. This module uses the standard library only."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from engine.config.budget import DEFAULT_STEP_TIMEOUT, Role
from engine.config.errors import EngineError, check_integer, check_number
from engine.config.lora import LoRARequest

# These limits apply to one HTTP request.
MAX_N = 128
MAX_CHOICES = 1024  # the number of prompts times n
MAX_POOLING_INPUTS = 2048  # texts to embed, or documents to score
MAX_STOP_STRINGS = 32
MAX_STOP_CHARACTERS = 256
MAX_BAD_WORDS = 128  # each may be as long as a stop string
MAX_LISTED_TOKENS = 1024  # in logit_bias, and in stop_token_ids
MAX_TOOLS = 512
MAX_BUFFERED_ENTRIES = 2_000_000  # tokens and logprobs that have been generated but not yet sent to the client

# An idle engine core sends its statistics this often, which shows that it has not hung.
HEARTBEAT_SECONDS = 1
LOG_LEVELS = ("debug", "info", "warning", "error", "critical")
LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"

_HOST_NAME_OR_ADDRESS = re.compile(r"[\w.-]{1,253}|[\da-fA-F]*:[\da-fA-F]*:[\w:.%]{0,60}", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class HttpSettings:
    """The flags that `engine serve` and `engine route` share."""

    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    allowed_origins: Sequence[str] = ()
    max_body_bytes: int = 8 << 20
    request_timeout: float = 3600
    shutdown_timeout: float = 30
    access_log: bool = True
    enable_log_requests: bool = False
    log_level: str = "info"

    def __post_init__(self) -> None:
        check_integer("--port", self.port, 0, 65535)
        check_integer("--max-body-bytes", self.max_body_bytes, 1)
        check_number("--request-timeout", self.request_timeout, 0, exclusive_minimum=True)
        check_number("--shutdown-timeout", self.shutdown_timeout, 0)


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """The flags of `engine serve` that say how the model is served."""

    served_model_name: Sequence[str]
    chat_template: str | None = None  # the text of the file that --chat-template names
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"
    max_queue_length: int = 1024
    step_timeout: float = DEFAULT_STEP_TIMEOUT
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    response_store_bytes: int = 256 << 20
    weight_update_dir: str | None = None
    lora_modules: Sequence[LoRARequest] = ()

    def __post_init__(self) -> None:
        names = [*set(self.served_model_name), *(adapter.lora_name for adapter in self.lora_modules)]
        for name in names:
            if names.count(name) > 1:
                raise EngineError(f"--lora-modules has the name {name!r}, which the model or another adapter has too")
        if not isinstance(self.default_chat_template_kwargs, Mapping):
            raise EngineError(
                '--default-chat-template-kwargs must be a JSON object, such as {"enable_thinking": false}'
            )
        if self.weight_update_dir is not None and not os.path.isdir(self.weight_update_dir):  # noqa: PTH112
            raise EngineError(f"--weight-update-dir is {self.weight_update_dir!r}, which is not a folder")
        check_integer("--response-store-bytes", self.response_store_bytes, 0)
        check_integer("--max-queue-length", self.max_queue_length, 0)
        check_number("--step-timeout", self.step_timeout, 2 * HEARTBEAT_SECONDS)


@dataclass(frozen=True, kw_only=True)
class DisaggregationSettings:
    """The flags of `engine serve` that make it a prefill node or a decode node."""

    splitwise_role: Role = "mixed"
    kv_transfer_key: str | None = field(default=None, repr=False)
    kv_transfer_host: str | None = None
    kv_transfer_port: int = 0
    kv_transfer_timeout: float = 10

    def __post_init__(self) -> None:
        check_integer("--kv-transfer-port", self.kv_transfer_port, 0, 65535)
        check_number("--kv-transfer-timeout", self.kv_transfer_timeout, 2)  # nodes send a heartbeat every second
        if self.kv_transfer_host is not None and not _HOST_NAME_OR_ADDRESS.fullmatch(self.kv_transfer_host):
            raise EngineError(
                f"--kv-transfer-host is {self.kv_transfer_host!r}; expected a name or an IP address, with no port"
            )
        if self.splitwise_role != "prefill" and (self.kv_transfer_host or self.kv_transfer_port):
            raise EngineError(
                "--kv-transfer-host and --kv-transfer-port need --splitwise-role prefill, "
                "because only a prefill node listens for KV transfers"
            )
