"""Gathers the rules and policy keys that the steps and the bot define in their own folders.

Only their small `rules.py` and `policy.py` modules are imported here, which keeps start-up quick for `checks lint`.
"""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import cast

from pydantic import create_model

from checks.core.policy import Policy
from checks.core.policy_types import PolicyKeys
from checks.core.rule import Rule, RuleCatalog
from checks.steps import STEP_NAMES

_PACKAGES = (*(f"checks.steps.{name}" for name in STEP_NAMES), "checks.bot")


@cache
def all_rules() -> RuleCatalog:
    rules: list[Rule] = []
    for package in _PACKAGES:
        rules.extend(import_module(f"{package}.rules").RULES)
    return RuleCatalog(rules)


@cache
def policy_model() -> type[Policy]:
    """Return the model of the whole policy file, which has the shared keys and the keys of every step."""
    key_sets: list[type[PolicyKeys]] = []
    for package in _PACKAGES:
        module_name = f"{package}.policy"
        if find_spec(module_name):
            import_module(module_name)
            key_sets += [keys for keys in PolicyKeys.__subclasses__() if keys.__module__ == module_name]
    # `Policy` comes last, so that a step can extend one of its tables.
    return cast(type[Policy], create_model("Policy", __base__=(*key_sets, Policy)))
