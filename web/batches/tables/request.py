"""What a caller asks of a table: how it is read, what is sent, and which fields come back."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from tokenspool.tables.shape import MAX_HEADER_ROW, NO_HEADER
from tokenspool.tasks.redis.records import dump_large
from tokenspool.web.batches.lines import MAX_REQUESTS
from tokenspool.web.http.request.fields import (
    MAX_METADATA_BYTES,
    MAX_TOKENS,
    WHOLE,
    Strict,
    Temperature,
)

MAX_FIELDS = 50
MAX_CHOICES = 100
# Each kind of field, as a JSON schema. A `choice` is made of its choices.
KINDS: dict[str, dict[str, Any]] = {
    "text": {"type": "string"},
    "number": {"type": "number"},
    "integer": {"type": "integer"},
    "boolean": {"type": "boolean"},
    "date": {"type": "string", "format": "date"},
}
Name = Annotated[str, Field(min_length=1, max_length=500)]
Sample = Annotated[
    Annotated[int, Field(ge=1, le=MAX_REQUESTS), WHOLE] | None,
    Field(description="Run only so many rows: the first that have no answer."),
]


class TableField(Strict):
    name: str = Field(min_length=1, max_length=100, description="It heads the field's column.")
    kind: Literal["text", "number", "integer", "boolean", "date", "choice"] = "text"
    choices: list[Name] = Field([], max_length=MAX_CHOICES, description="Of the kind `choice`.")
    description: str = Field("", max_length=1000, description="The model reads it.")
    optional: bool = Field(False, description="Whether the model may leave it empty.")

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if self.kind == "choice" and not self.choices:
            raise ValueError(f"List the choices of {self.name!r}")
        if self.kind != "choice" and self.choices:
            raise ValueError(f"{self.name!r} has choices, so its kind must be choice")
        return self

    @property
    def definition(self) -> dict[str, Any]:
        kind = KINDS.get(self.kind) or {"enum": list(dict.fromkeys(self.choices))}
        kind = {"anyOf": [kind, {"type": "null"}]} if self.optional else kind
        return kind | ({"description": self.description} if self.description else {})


class TableRequest(Strict):
    file_id: str = Field(
        description="A table, or a .zip file of images, that was uploaded with the purpose `table`."
    )
    column: Name | None = None
    template: str | None = Field(None, max_length=6000, description="With columns in {braces}.")
    system: str | None = Field(None, max_length=6000)
    fields: list[TableField] = Field(
        [], max_length=MAX_FIELDS, description="What to extract from each row, a column for each."
    )
    raw: bool = False
    sheet: Name | None = None
    separator: Name | None = Field(None, description="One sign such as `;`, or `tab` or `none`.")
    header_row: Annotated[int, Field(ge=NO_HEADER, le=MAX_HEADER_ROW), WHOLE] | None = Field(
        None, description="The row that names the columns. 0 is none."
    )
    encoding: Name | None = None
    model: Name | None = None
    max_tokens: Annotated[int, Field(ge=1, le=MAX_TOKENS), WHOLE] | None = None
    temperature: Temperature | None = None
    sample: Sample = None

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        names = [each.name.casefold() for each in self.fields]
        if twice := next((e.name for e in self.fields if names.count(e.name.casefold()) > 1), None):
            raise ValueError(f"Two fields are named {twice!r}. Rename one")
        if (size := len(dump_large(self.kept))) > MAX_METADATA_BYTES:
            raise ValueError(
                f"The template, instructions and fields have {size:,} bytes together, and the"
                f" limit is {MAX_METADATA_BYTES:,}. Shorten them"
            )
        return self

    @property
    def kept(self) -> dict[str, Any]:
        """Return what a batch keeps in its metadata, to read the table as it did at its start."""
        return self.model_dump(exclude={"sample"}, exclude_defaults=True)

    @property
    def options(self) -> dict[str, Any]:
        """Return what the child process is told. The fields become the command's --schema."""
        options = self.model_dump(exclude={"file_id", "fields"}, exclude_none=True)
        if properties := {each.name: each.definition for each in self.fields}:
            options["schema"] = {"type": "object", "properties": properties}
            options["schema"]["required"] = list(properties)
        return options


class RestRequest(Strict):
    sample: Sample = None
