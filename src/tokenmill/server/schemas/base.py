"""What all bodies share."""

from typing import Annotated, Any, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic_core import PydanticCustomError

T = TypeVar("T")

# Otherwise a million bad items would make a million errors.
Items = Annotated[list[T], Field(fail_fast=True)]
TokenId = Annotated[int, Field(strict=True, ge=0, le=2**31 - 1)]


class Body(BaseModel):
    model_config = ConfigDict(extra="ignore")

    @property
    def may_compile(self) -> bool:
        """Whether it may bring a grammar or a template, which can take seconds however small."""
        return False

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


def expecting(description: str) -> WrapValidator:
    """One plain error for a union, in place of one for each of its members."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise PydanticCustomError("union", f"Input should be {description}") from None

    return WrapValidator(validate)
