"""The JSON that the model must answer with.

These classes have comments instead of docstrings, because pydantic would send a docstring to the model in the schema.
"""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


# A line that the model suspects of a bug.
class Suspect(_StrictModel):
    path: Annotated[str, Field(max_length=200)]
    # The model quotes the line and gives no line number, because it would have to guess the number.
    code: Annotated[str, Field(max_length=200)]
    problem: Annotated[str, Field(max_length=300)]


class Answer(_StrictModel):
    overview: Annotated[str, Field(max_length=500)]  # what the change does
    motivation: Annotated[str, Field(max_length=500)]  # why the change is needed
    suspects: Annotated[list[Suspect], Field(max_length=3)]
