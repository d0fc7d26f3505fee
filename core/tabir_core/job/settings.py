"""The keys of a job file, their defaults, and the rules among them."""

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

from tabir_core.job.toml import Table

MIN_MASKED_QUORUM = 3
MOST_PRIVATE_ROWS = 1 << 31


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
    label: str | None = None
    loader: str | None = None
    tokenizer: str | None = None
    shape: list[PositiveInt] | None = None
    classes: Annotated[int, Field(ge=2)] | None = None
    outputs: PositiveInt | None = None
    range: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None

    @model_validator(mode="after")
    def _one_description(self) -> Self:
        if self.schema_file and not self.label:
            raise ValueError("label is required with a schema: name the column to predict")
        if self.schema_file and (self.loader or self.shape or self.classes or self.outputs or self.range):
            raise ValueError("a schema describes the whole table, so remove loader, shape, classes, outputs and range")
        if self.classes and self.outputs:
            raise ValueError("give classes (classification) or outputs (regression), not both")
        if self.range and self.range[0] > self.range[1]:
            raise ValueError("range is [lowest, highest]")
        return self


class TrainingSettings(Table):
    rounds: PositiveInt
    local_steps: PositiveInt | None = None
    local_epochs: PositiveInt | None = None
    batch_size: PositiveInt = 64
    learning_rate: PositiveFloat = 0.1
    optimizer: Annotated[Literal["sgd", "adam", "adamw"], AnyCase] = "sgd"
    momentum: float = Field(0.0, ge=0, lt=1)
    precision: Annotated[Literal["full", "bf16"], AnyCase] = "full"
    weight_decay: NonNegativeFloat = 0.0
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
    unit: Annotated[Literal["row"], AnyCase] | None = None


class Settings(Table):
    task: Annotated[Literal["train"], AnyCase] = "train"
    model: ModelSettings
    data: DataSettings = DataSettings()
    training: TrainingSettings
    strategy: StrategySettings = StrategySettings()
    federation: FederationSettings
    privacy: PrivacySettings = PrivacySettings()
    aggregation: AggregationSettings = AggregationSettings()

    @model_validator(mode="before")
    @classmethod
    def _name_missing_keys(cls, content: dict[str, Any]) -> dict[str, Any]:
        """A missing table is reported as the key that it lacks."""
        return {"model": {}, "training": {}, "federation": {}} | content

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
        return 0 if not self.shares_noise else -(-self.training.rounds // 20) if given is None else given

    @property
    def unused_keys(self) -> tuple[str, ...]:
        """Those that mean nothing in this privacy mode."""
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
