"""A job file's tables together, and the rules among them."""

from functools import cache
from typing import Annotated, Any, Literal, Self

from pydantic import (
    model_validator,
)

from tabir_core.job.keys import (
    AggregationSettings,
    AnyCase,
    DataSettings,
    FederationSettings,
    ModelSettings,
    PrivacySettings,
    StatisticsSettings,
    StrategySettings,
    TrainingSettings,
    folded_name,
)
from tabir_core.job.roles import Role
from tabir_core.job.synthesis import SynthesisSettings
from tabir_core.job.toml import Table

MIN_MASKED_QUORUM = 3
MOST_PRIVATE_ROWS = 1 << 31
TASK_TABLES = {"train": ("model", "training", "strategy"), "statistics": ("statistics",), "synthesize": ("synthesis",)}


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
        trains = folded_name(content.get("task", "train")) == "train"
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
        if self.task != "train" and self.data.holdout:
            raise ValueError(f'data.holdout is for scoring a model, and task = "{self.task}" has none. Remove it')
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
    def unused_keys(self) -> list[str]:
        """The keys that mean nothing for this task and privacy mode."""
        unused = Role.NOT_WITH_SHARED_NOISE if self.shares_noise else Role.SHARED_NOISE_ONLY
        return keys_with(unused if self.task == "train" else unused | Role.TRAINING_ONLY)

    @property
    def masked(self) -> bool:
        return self.aggregation.method == "masked"

    @property
    def encrypted(self) -> bool:
        return self.aggregation.method == "ckks"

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


@cache
def keys_with(roles: Role) -> list[str]:
    """Returns the keys that have any of these roles, each as `table.key`."""
    return [
        f"{table}.{field.alias or name}"
        for table, holder in Settings.model_fields.items()
        for name, field in getattr(holder.annotation, "model_fields", {}).items()
        if any(isinstance(own, Role) and own & roles for own in field.metadata)
    ]
