"""Each table of a job file: its keys and their defaults."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from tabir_core.job.roles import Role
from tabir_core.job.toml import Table

# Also the most steps or epochs in one round.
MOST_ROUNDS = 10_000_000
MOST_SITES = 1_000_000
MOST_CLASSES = 1_000_000


def folded_name(value: Any) -> Any:
    """Built-in names are read in any letter case; references to files are left alone."""
    return value.lower() if isinstance(value, str) and ":" not in value else value


def _fingerprint(text: str) -> str:
    """Tools print one in either letter case, and some with colons."""
    digits = re.sub(r"^sha-?256|[\s:]", "", text.strip().lower())
    if not re.fullmatch("[0-9a-f]{64}", digits):
        raise ValueError("a fingerprint is the 64 hexadecimal digits that `tabir certs show` prints")
    return digits


def _in_either_form(advice: str) -> WrapValidator:
    """Gives one message for a key that has two forms. Pydantic would report on each, under its own name for it."""

    def validate(value: Any, check: ValidatorFunctionWrapHandler) -> Any:
        try:
            return check(value)
        except ValidationError:
            raise ValueError(f"{advice}, not {value!r:.60}") from None

    return WrapValidator(validate)


AnyCase = BeforeValidator(folded_name)
OwnFile = Annotated[str | None, Role.FILE | Role.PER_PARTY]
StepCount = Annotated[int, Field(gt=0, le=MOST_ROUNDS)]


class ModelSettings(Table):
    factory: Annotated[str, AnyCase, Role.FILE]
    args: dict[str, JsonValue] = Field(default_factory=dict)
    weights: Annotated[OwnFile, Role.SHAPES_MODEL] = None
    loss: Annotated[str | None, Role.FILE] = None


class DataSettings(Table):
    schema_file: Annotated[str | None, Role.PER_PARTY] = Field(None, alias="schema")
    label: str | Annotated[list[str], Field(min_length=2)] | None = None
    loader: OwnFile = None
    augment: Annotated[OwnFile, Role.SHAPES_MODEL] = None
    tokenizer: OwnFile = None
    shape: list[PositiveInt] | None = None
    # How many, or their names in order.
    classes: Annotated[
        Annotated[int, Field(ge=2, le=MOST_CLASSES)] | Annotated[list[str], Field(min_length=2)] | None,
        _in_either_form(f"give a number from 2 to {MOST_CLASSES:,} or their names"),
    ] = None
    multilabel: bool | None = None
    outputs: PositiveInt | None = None
    range: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    # False while the keys above hold facts that were read from records, and that nobody has checked.
    reviewed: Annotated[bool | None, Role.PER_PARTY] = None
    # The share of its records that each site keeps back, to score the model on.
    holdout: Annotated[float, Field(gt=0, lt=1)] | None = None

    @model_validator(mode="after")
    def _one_description(self) -> Self:
        if self.schema_file and (self.loader or self.shape or self.classes or self.outputs or self.range):
            raise ValueError("a schema describes the whole table, so remove loader, shape, classes, outputs and range")
        if len(self.labels) > 1 and not self.schema_file:
            raise ValueError("only a table's label may be several columns. For arrays, set multilabel = true")
        if self.classes and self.outputs:
            raise ValueError("give classes (classification) or outputs (regression), not both")
        if self.range and self.range[0] > self.range[1]:
            raise ValueError("range is [lowest, highest]")
        for names in (self.labels, self.class_names or []):
            if len({name.casefold() for name in names}) < len(names):
                raise ValueError("a label or a class is named twice")
        return self

    @property
    def labels(self) -> list[str]:
        return [self.label] if isinstance(self.label, str) else self.label or []

    @property
    def class_names(self) -> list[str] | None:
        return [str(code) for code in range(self.classes)] if isinstance(self.classes, int) else self.classes

    @property
    def class_count(self) -> int | None:
        return len(self.classes) if isinstance(self.classes, list) else self.classes


class TrainingSettings(Table):
    rounds: int = Field(gt=0, le=MOST_ROUNDS)
    local_steps: Annotated[StepCount | None, Role.NOT_WITH_SHARED_NOISE] = None
    local_epochs: Annotated[StepCount | None, Role.NOT_WITH_SHARED_NOISE] = None
    batch_size: Annotated[PositiveInt, Role.NOT_WITH_SHARED_NOISE] = 64
    learning_rate: PositiveFloat = 0.1
    schedule: Annotated[Literal["constant", "linear", "cosine"], AnyCase] | None = None
    warmup_rounds: PositiveInt | None = None
    optimizer: Annotated[Literal["sgd", "adam", "adamw"], AnyCase] = "sgd"
    momentum: float = Field(0.0, ge=0, lt=1)
    precision: Annotated[Literal["full", "bf16"], AnyCase] = "full"
    weight_decay: NonNegativeFloat = 0.0
    class_weights: Annotated[
        list[PositiveFloat] | dict[str, PositiveFloat] | None,
        _in_either_form("give numbers above 0, as a list or a table by class"),
    ] = None
    flower_client: Annotated[OwnFile, Role.SHAPES_MODEL] = None
    eval_every: Annotated[PositiveInt, Role.PER_PARTY] = 1
    early_stopping: Annotated[PositiveInt | None, Role.PER_PARTY] = None
    early_stopping_metric: Annotated[Literal["loss", "accuracy", "rmse", "mae"], AnyCase, Role.PER_PARTY] = "loss"
    seed: int = 0

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.local_steps and self.local_epochs:
            raise ValueError("give local_steps or local_epochs, not both")
        if self.momentum and self.optimizer != "sgd":
            raise ValueError(f"momentum belongs to sgd, so remove it for {self.optimizer}")
        return self

    @property
    def epochs(self) -> int:
        """A round's passes over the records, where `local_steps` is not given."""
        return self.local_epochs or 1

    def in_round(self, number: int) -> Self:
        """With the schedule's learning rate, which follows the round alone so that no party need keep count."""
        if not (self.schedule or self.warmup_rounds):
            return self
        warmup = self.warmup_rounds or 0
        done = (number - 1 - warmup) / max(1, self.rounds - warmup)
        decay = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}.get(self.schedule or "", 1)
        share = number / (warmup + 1) if number <= warmup else decay
        return self.model_copy(update={"learning_rate": self.learning_rate * share})


class StatisticsSettings(Table):
    columns: list[str] | None = None
    cross_tables: list[Annotated[list[str], Field(min_length=2, max_length=3)]] = Field(default_factory=list)
    quantiles: list[Annotated[float, Field(gt=0, lt=1)]] = Field(default_factory=lambda: [0.25, 0.5, 0.75])
    bins: int = Field(20, ge=2, le=1000)
    mechanism: Annotated[Literal["gaussian", "laplace"], AnyCase] = "gaussian"


class PluginSettings(Table):
    """A name, beside keys that are passed to whatever it names."""

    model_config = ConfigDict(extra="allow")

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class StrategySettings(PluginSettings):
    name: Annotated[str, AnyCase, Role.FILE] = "fedavg"


class AggregationSettings(PluginSettings):
    method: Annotated[str, AnyCase, Role.FILE] = "masked"


class FederationSettings(Table):
    sites: int = Field(gt=0, le=MOST_SITES)
    cohort: PositiveInt | None = None
    quorum: PositiveInt | None = None
    round_timeout: Annotated[PositiveFloat, Role.PER_PARTY] = 600.0
    patience: Annotated[PositiveFloat, Role.PER_PARTY] = 3600.0
    pins: Annotated[dict[str, Annotated[str, AfterValidator(_fingerprint)]] | None, Role.PER_PARTY] = None

    @model_validator(mode="after")
    def _a_pin_for_each(self) -> Self:
        if self.pins is not None and len(set(self.pins.values())) < max(1, len(self.pins)):
            raise ValueError("pins must name at least one site, and give each a fingerprint of its own")
        return self


class PrivacySettings(Table):
    mode: Annotated[Literal["local", "shared", "off"], AnyCase] = "local"
    epsilon: PositiveFloat = 3.0
    delta: float = Field(1e-6, ge=1e-12, lt=1)
    clip: Annotated[PositiveFloat, Role.TRAINING_ONLY] = 1.0
    sample_rate: Annotated[float, Role.TRAINING_ONLY | Role.SHARED_NOISE_ONLY] = Field(0.03, gt=0, le=1)
    colluders: NonNegativeInt = 1
    spare_attempts: Annotated[Annotated[int, Field(ge=0, le=MOST_ROUNDS)] | None, Role.SHARED_NOISE_ONLY] = None
    # "row", or the column that names the person.
    unit: Annotated[str, AfterValidator(lambda unit: "row" if unit.lower() == "row" else unit)] | None = None
    error_bound: PositiveFloat | None = None

    @property
    def person_column(self) -> str | None:
        return None if self.unit == "row" else self.unit
