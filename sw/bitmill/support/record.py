"""The base of everything that is stored as JSON and checked when it is made."""

import pydantic


class Record(pydantic.BaseModel):
    """An immutable value that refuses unknown fields."""

    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        arbitrary_types_allowed=True,
        allow_inf_nan=False,
        defer_build=True,
    )


def require(condition: object, message: str) -> None:
    """Fail a record's validation."""
    if not condition:
        raise ValueError(message)


def first_problem(error: pydantic.ValidationError) -> str:
    """Return one line that says where a record is wrong, and how."""
    problem = error.errors()[0]
    place = ".".join(map(str, problem["loc"]))
    message = problem["msg"].removeprefix("Value error, ")
    return f"{place}: {message}" if place else message
