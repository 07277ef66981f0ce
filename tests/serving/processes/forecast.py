"""A type whose values are bounded, so that even the bundled model has to finish one."""

from typing import Literal

from pydantic import BaseModel, Field


class Forecast(BaseModel):
    sky: Literal["sunny", "cloudy", "rainy"]
    is_windy: bool
    degrees: int = Field(ge=-20, le=40)
    city: str = Field(max_length=12)
