"""What the results of all commands are made of."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict

# A file's name need not be valid Unicode, but JSON must be.
PathText = Annotated[str, BeforeValidator(lambda path: path.encode(errors="backslashreplace").decode())]


class Part(BaseModel):
    model_config = ConfigDict(frozen=True)


class SkippedFile(Part):
    path: PathText
    reason: str
