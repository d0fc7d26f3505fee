"""The keys of a job file, their defaults, and the rules among them."""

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
    model_validator,
)

from tabir_core.job.synthesis import SynthesisSettings
from tabir_core.job.toml import Table

MIN_MASKED_QUORUM = 3
MOST_PRIVATE_ROWS = 1 << 31
TASK_TABLES = {"train": ("model", "training", "strategy"), "statistics": ("statistics",), "synthesize": ("synthesis",)}


def _lower(value: Any) -> Any:
    """Built-in names are read in any letter case; references to files are left alone."""
    return value.lower() if isinstance(value, str) and ":" not in value else value


def _fingerprint(text: str) -> str:
    """Tools print one in either letter case, and some with colons."""
    digits = re.sub(r"^sha-?256|[\s:]", "", text.strip().lower())
    if not re.fullmatch("[0-9a-f]{64}", digits):
        raise ValueError("a fingerprint is the 64 hexadecimal digits that `tabir certs show` prints")
    return digits


AnyCase = BeforeValidator(_lower)


class ModelSettings(Table):
    factory: Annotated[str, AnyCase]
    args: dict[str, JsonValue] = Field(default_factory=dict)
    weights: str | None = None
    loss: str | None = None


class DataSettings(Table):
    schema_file: str | None = Field(None, alias="schema")
    label: str | Annotated[list[str], Field(min_length=2)] | None = None
    loader: str | None = None
    augment: str | None = None
    tokenizer: str | None = None
    shape: list[PositiveInt] | None = None
    # How many, or their names in order.
    classes: Annotated[int, Field(ge=2)] | Annotated[list[str], Field(min_length=2)] | None = None
    multilabel: bool | None = None
    outputs: PositiveInt | None = None
    range: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None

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
    rounds: PositiveInt
    local_steps: PositiveInt | None = None
    local_epochs: PositiveInt | None = None
    batch_size: PositiveInt = 64
    learning_rate: PositiveFloat = 0.1
    schedule: Annotated[Literal["constant", "linear", "cosine"], AnyCase] | None = None
    warmup_rounds: PositiveInt | None = None
    optimizer: Annotated[Literal["sgd", "adam", "adamw"], AnyCase] = "sgd"
    momentum: float = Field(0.0, ge=0, lt=1)
    precision: Annotated[Literal["full", "bf16"], AnyCase] = "full"
    weight_decay: NonNegativeFloat = 0.0
    class_weights: list[PositiveFloat] | dict[str, PositiveFloat] | None = None
    flower_client: str | None = None
    eval_every: PositiveInt = 1
    early_stopping: PositiveInt | None = None
    early_stopping_metric: Annotated[Literal["loss", "accuracy", "rmse", "mae"], AnyCase] = "loss"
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
    name: Annotated[str, AnyCase] = "fedavg"


class AggregationSettings(PluginSettings):
    method: Annotated[str, AnyCase] = "masked"


class FederationSettings(Table):
    sites: PositiveInt
    cohort: PositiveInt | None = None
    quorum: PositiveInt | None = None
    round_timeout: PositiveFloat = 600.0
    patience: PositiveFloat = 3600.0
    pins: dict[str, Annotated[str, AfterValidator(_fingerprint)]] | None = None

    @model_validator(mode="after")
    def _a_pin_for_each(self) -> Self:
        if self.pins is not None and len(set(self.pins.values())) < max(1, len(self.pins)):
            raise ValueError("pins must name at least one site, and give each a fingerprint of its own")
        return self


class PrivacySettings(Table):
    mode: Annotated[Literal["local", "shared", "off"], AnyCase] = "local"
    epsilon: PositiveFloat = 3.0
    delta: float = Field(1e-6, ge=1e-12, lt=1)
    clip: PositiveFloat = 1.0
    sample_rate: float = Field(0.03, gt=0, le=1)
    colluders: NonNegativeInt = 1
    spare_attempts: NonNegativeInt | None = None
    # "row", or the column that names the person.
    unit: Annotated[str, AfterValidator(lambda unit: "row" if unit.lower() == "row" else unit)] | None = None
    error_bound: PositiveFloat | None = None

    @property
    def person_column(self) -> str | None:
        return None if self.unit == "row" else self.unit


class Settings(Table):
    task: Annotated[Literal["train", "statistics", "synthesize"], AnyCase] = "train"
    model: ModelSettings = ModelSettings(factory="")
    data: DataSettings = DataSettings()
    training: TrainingSettings = TrainingSettings(rounds=1)
    statistics: StatisticsSettings = StatisticsSettings()
    synthesis: SynthesisSettings = SynthesisSettings()
    strategy: StrategySettings = StrategySettings()
    federation: FederationSettings
    privacy: PrivacySettings = PrivacySettings()
    aggregation: AggregationSettings = AggregationSettings()

    @model_validator(mode="before")
    @classmethod
    def _name_missing_keys(cls, content: dict[str, Any]) -> dict[str, Any]:
        """A missing table is reported as the key that it lacks."""
        trains = _lower(content.get("task", "train")) == "train"
        return {table: dict[str, Any]() for table in ["model", "training"] * trains + ["federation"]} | content

    @model_validator(mode="after")
    def _fits_its_task(self) -> Self:
        if stray := sorted(self._unused_tables & self.model_fields_set):
            owner = next(task for task, tables in TASK_TABLES.items() if stray[0] in tables)
            raise ValueError(f'[{stray[0]}] belongs to task = "{owner}", and this job\'s is "{self.task}"')
        if self.task == "train" and self.data.schema_file and not self.data.label:
            raise ValueError("data: label is required with a schema: name the column to predict")
        if self.task != "train" and not self.data.schema_file:
            raise ValueError(f'task = "{self.task}" is for a table, so it needs data.schema')
        if self.mechanism == "laplace" and self.shares_noise:
            raise ValueError('Laplace noise cannot be shared, so use privacy.mode = "local" or the gaussian mechanism')
        if self.training.flower_client and self.private:
            raise ValueError(
                "a Flower client trains by itself, so Tabir cannot clip and noise each record's gradient: "
                'set privacy.mode = "off", or remove training.flower_client and let Tabir train the model'
            )
        return self

    def in_use(self) -> dict[str, Any]:
        """As a job file, with defaults written out, and without what this task and privacy mode have no use for."""
        content = self.model_dump(by_alias=True, exclude_none=True, exclude=self._unused_tables)
        for table, name in (key.split(".") for key in self.unused_keys):
            content.get(table, {}).pop(name, None)
        return content

    @property
    def _unused_tables(self) -> set[str]:
        return {table for task, tables in TASK_TABLES.items() if task != self.task for table in tables}

    @property
    def rounds(self) -> int:
        return {"train": self.training.rounds, "statistics": 1, "synthesize": self.synthesis.rounds}[self.task]

    @property
    def for_scoring(self) -> "Settings":
        """For the sites' held-out records: a job of one round, with each site's own noise."""
        privacy = self.privacy.model_copy(update={"mode": "local"} if self.private else {})
        return self.model_copy(update={"privacy": privacy, "training": self.training.model_copy(update={"rounds": 1})})

    @property
    def mechanism(self) -> Literal["gaussian", "laplace"]:
        return self.statistics.mechanism

    @property
    def private(self) -> bool:
        return self.privacy.mode != "off"

    @property
    def shares_noise(self) -> bool:
        return self.privacy.mode == "shared"

    @property
    def noise_sharers(self) -> int:
        """The fewest honest sites whose noise is in anything that the coordinator sees."""
        return self.quorum - self.privacy.colluders if self.shares_noise else 1

    @property
    def spare_attempts(self) -> int:
        """With shared noise a retry is a release of its own. With local noise it repeats the stored update."""
        given = self.privacy.spare_attempts
        return 0 if not self.shares_noise else -(-self.rounds // 20) if given is None else given

    @property
    def unused_keys(self) -> tuple[str, ...]:
        """Those that mean nothing in this privacy mode."""
        if self.task != "train":
            return "privacy.clip", "privacy.sample_rate", *["privacy.spare_attempts"] * (not self.shares_noise)
        if self.shares_noise:
            return "training.batch_size", "training.local_steps", "training.local_epochs"
        return "privacy.sample_rate", "privacy.spare_attempts"

    @property
    def masked(self) -> bool:
        return self.aggregation.method == "masked"

    @property
    def cohort(self) -> int:
        return self.federation.cohort or self.federation.sites

    @property
    def quorum(self) -> int:
        just_over_two_thirds = 2 * self.cohort // 3 + 1
        return self.federation.quorum or max(just_over_two_thirds, self._least_quorum)

    @property
    def _least_quorum(self) -> int:
        """Under masking, any two quorums share an honest site, and any quorum holds two."""
        colluders = self.privacy.colluders
        return max(MIN_MASKED_QUORUM, (self.cohort + colluders) // 2 + 1, colluders + 2) if self.masked else 1

    @model_validator(mode="after")
    def _noise_can_be_shared(self) -> Self:
        if self.shares_noise and not self.masked:
            raise ValueError(
                'privacy.mode = "shared" leaves each site with too little noise of its own, '
                'so it needs aggregation.method = "masked"'
            )
        if self.shares_noise and (self.training.local_epochs or (self.training.local_steps or 1) > 1):
            raise ValueError(
                'with privacy.mode = "shared" a round is one step of the whole federation: '
                "remove training.local_steps and local_epochs, and raise training.rounds instead"
            )
        return self

    @model_validator(mode="after")
    def _a_round_is_possible(self) -> Self:
        cohort, least = self.cohort, self._least_quorum
        if cohort > self.federation.sites:
            raise ValueError(f"federation.cohort ({cohort}) exceeds federation.sites ({self.federation.sites})")
        if self.masked and cohort < MIN_MASKED_QUORUM:
            raise ValueError(
                f"masked aggregation needs at least {MIN_MASKED_QUORUM} sites in a round, and this job has {cohort}: "
                'add sites, or set aggregation.method = "plain"'
            )
        if least > cohort:
            raise ValueError(f"privacy.colluders must leave two honest sites, so it is at most {cohort - 2} here")
        if self.quorum > cohort:
            raise ValueError(f"federation.quorum ({self.quorum}) exceeds the {cohort} sites of a round")
        if self.federation.pins and len(self.federation.pins) < self.quorum:
            raise ValueError(f"federation.pins admits only the sites that it names, so name at least {self.quorum}")
        if self.quorum < least:
            raise ValueError(
                f"federation.quorum must be at least {least} to mask among {cohort} sites, "
                f"of which {self.privacy.colluders} may collude"
            )
        return self
