"""The base classes and value types from which the policy's tables are built."""

import re
import shlex
from collections.abc import Callable
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from checks.core.paths import PathSet


class PolicyTable(BaseModel):
    """One TOML table of the policy. The field `extra_tags` is the key `extra-tags`, and an unknown key is an error."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, alias_generator=lambda name: name.replace("_", "-")
    )


class PolicyKeys(PolicyTable):
    """The top-level policy keys that one step adds. A step defines a subclass in its `policy.py`.

    The policy that `checks.config` loads inherits from all of these subclasses, so one object holds every key.
    """

    @classmethod
    def of(cls, policy: PolicyTable) -> Self:
        """Return `policy` itself, typed so that this step's keys can be read from it."""
        if not isinstance(policy, cls):
            raise TypeError(
                f"The policy has no {cls.__name__}. List the step in STEP_NAMES in checks/steps/__init__.py."
            )
        return policy


def expand_string(expand: Callable[[str], object]) -> BeforeValidator:
    """Return a validator that lets users write a plain string in place of a list or a table."""

    def validate(value: object) -> object:
        return expand(value) if isinstance(value, str) else value

    return BeforeValidator(validate)


def must_match(pattern: str, description: str) -> AfterValidator:
    """Return a validator for text. `description` tells the user what the regular expression accepts."""

    def validate(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"it must be {description}")
        return text

    return AfterValidator(validate)


def _use_forward_slashes(path: str) -> str:
    return path.replace("\\", "/")


def _with_plain_spaces(command: str) -> str:
    """A command that was pasted from a web page may hold no-break spaces."""
    return command.replace("\N{NO-BREAK SPACE}", " ")


def _split_command(command: str) -> list[str]:
    return shlex.split(_with_plain_spaces(command))


def _validate_path_pattern(pattern: str) -> str:
    PathSet([pattern])  # raises ValueError if the pattern is malformed
    return pattern


def _validate_relative_glob(pattern: str) -> str:
    if not pattern or pattern.startswith("/") or ".." in pattern.split("/"):
        raise ValueError("it must be a path inside the project's folder, without a leading slash")
    return pattern


def _validate_regex(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"it is not a regular expression: {error}") from None
    return pattern


def _reject_boolean(value: object) -> object:
    """Refuse `true` and `false`, which pydantic would otherwise read as 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


ONE_OR_MANY = expand_string(lambda text: [text])

Name = Annotated[str, must_match(r"\w[\w.+-]*", "letters and digits, with any of . _ + - between them")]
Tag = Annotated[str, must_match(r"(?!\s)[^\[\]【】\n]+(?<!\s)", "a tag without its brackets, or spaces around it")]
Heading = Annotated[str, must_match(r"(?s)\W*\w.*", "text with a letter or a digit")]
Texts = Annotated[tuple[str, ...], ONE_OR_MANY]
Regex = Annotated[str, AfterValidator(_validate_regex)]
Folder = Annotated[str, AfterValidator(_use_forward_slashes)]
Folders = Annotated[tuple[Folder, ...], ONE_OR_MANY]
Pattern = Annotated[Folder, Field(min_length=1), AfterValidator(_validate_path_pattern)]
Patterns = Annotated[tuple[Pattern, ...], ONE_OR_MANY]
RelativeGlob = Annotated[Folder, AfterValidator(_validate_relative_glob)]
RelativeGlobs = Annotated[tuple[RelativeGlob, ...], ONE_OR_MANY]
Script = Annotated[
    str, must_match(r"(?s)[^\x00]*[^\s\x00][^\x00]*", "a shell command"), AfterValidator(_with_plain_spaces)
]
Command = Annotated[tuple[str, ...], expand_string(_split_command)]
Number = Annotated[float, BeforeValidator(_reject_boolean)]
Seconds = Annotated[Number, Field(gt=0, allow_inf_nan=False)]
