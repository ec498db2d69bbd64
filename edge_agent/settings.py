"""Every setting, with its default. The fleet's sections reach agents in the grant."""

import difflib
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationError,
    model_validator,
)

from edge_agent.errors import BadInput
from edge_agent.tiers import DEFAULT_CEILINGS, Tier, parse_tier
from edge_agent.wording import count
from scheduler.units import DAY, HOUR, format_duration, parse_duration, parse_rate, parse_size
from transport.udp import split_address
lazy from edge_agent.attestation import Demands

FLEET_SECTIONS = ("privacy", "training", "codec")
HUB_SECTIONS = ("aggregation", "push")
SMALLEST_COHORT = 4  # With fewer, the threshold leaves no room for a dropout.


def _spelled(parse: Any) -> BeforeValidator:
    return BeforeValidator(lambda value: parse(value) if isinstance(value, str) else value)


def _address(text: str) -> str:
    split_address(text)
    return text


def _word(text: str) -> str:
    return text.strip().lower()


def _duration_text(seconds: float) -> str:
    short = format_duration(seconds)
    return short if parse_duration(short) == seconds else f"{seconds}s"


# A bare number is refused by the parser, since it could be seconds or hours.
Duration = Annotated[
    float,
    BeforeValidator(lambda value: parse_duration(str(value))),
    PlainSerializer(_duration_text),
]
Size = Annotated[int, _spelled(parse_size), Field(gt=0)]
Rate = Annotated[float, _spelled(parse_rate), Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(gt=0, le=10**9)]
Share = Annotated[float, Field(ge=0, lt=1)]
HostAndPort = Annotated[str, AfterValidator(_address)]
Word = _spelled(_word)
Words = Annotated[tuple[str, ...], _spelled(lambda text: tuple(filter(str.strip, text.split(","))))]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Privacy(Section):
    runs_per_record: Count = 60
    delta: Annotated[float, Field(ge=1e-12, le=1e-2)] = 1e-5
    ceilings: dict[
        Annotated[Tier, _spelled(parse_tier)], Annotated[float, Field(ge=0.1, le=100)]
    ] = DEFAULT_CEILINGS

    def ceiling(self, tier: Tier) -> float:
        """No tier is looser than the one below it, whatever was set."""
        ceilings = DEFAULT_CEILINGS | self.ceilings
        return min(value for other, value in ceilings.items() if other.rank <= tier.rank)


class Training(Section):
    batch_size: Count = 256
    steps: Count = 12
    min_interval: Duration = 6 * HOUR
    learning_rate: Positive | None = None
    agents: Count | None = None
    clip_norm: Positive = 1.0
    proximal_mu: Annotated[float, Field(ge=0)] = 0.001
    on_new_model: Annotated[Literal["finish", "restart"], Word] = "finish"


class Codec(Section):
    uplink_step: Annotated[float, Field(ge=0.01, le=16)] = 4.0
    downlink_step: Annotated[float, Field(ge=0.01, le=16)] = 2.5


class Aggregation(Section):
    rule: Annotated[Literal["mean", "trimmed-mean", "median", "multi-krum"], Word] = "mean"
    tolerate: Count = 1
    weights: Annotated[Literal["records", "equal", "quality"], Word] = "records"
    judge: bool = True
    rounds: Annotated[Literal["buffered", "synchronous"], Word] = "buffered"
    buffer: Count = 5
    max_wait: Duration = 12 * HOUR
    momentum: Share = 0.6
    look_ahead: Annotated[float, Field(ge=0, le=4)] = 1.0
    secure: bool = False
    smallest_cohort: Annotated[int, Field(ge=SMALLEST_COHORT, le=16)] = SMALLEST_COHORT

    @property
    def secrecy(self) -> int | None:
        """The smallest cohort, where rounds are secure."""
        return self.smallest_cohort if self.secure else None

    @property
    def fewest_agents(self) -> int:
        """How many must contribute to a round before the rule's guarantee holds."""
        if self.rule == "mean":
            return 1
        return 2 * self.tolerate + (3 if self.rule == "multi-krum" else 1)

    @property
    def requirement(self) -> str:
        bad = count(self.tolerate, "bad one")
        return f"{self.rule} needs {self.fewest_agents} agents in a round to tolerate {bad}"

    @model_validator(mode="after")
    def _needs_only_sums(self) -> Aggregation:
        asked = {"rule": (self.rule, "mean"), "weights": (self.weights, "records", "equal")}
        for key, (value, *possible) in asked.items():
            if self.secure and value not in possible:
                raise ValueError(
                    f"{key} = {value!r} needs to see each update, and a secure hub sees only their "
                    f"sum; use {' or '.join(map(repr, possible))}"
                )
        return self

    @model_validator(mode="after")
    def _buffer_suits_rule(self) -> Aggregation:
        if self.rounds == "buffered" and self.buffer < self.fewest_agents:
            other_way = ", or lower aggregation.tolerate" * (self.tolerate > 1)
            raise ValueError(
                f"{self.requirement}, and the buffer is {self.buffer}; "
                f"raise aggregation.buffer to {self.fewest_agents}{other_way}"
            )
        return self


class Push(Section):
    loss: Annotated[float, Field(ge=0, le=0.8)] = 0.35
    bytes_per_day: Annotated[int, _spelled(parse_size), Field(ge=0)] = 1_000_000
    skip_one_window: bool = True


class Attestation(Section):
    """What a hub must prove. It is demanded where there are `measurements`."""

    measurements: Words = ()
    min_tcb: dict[str, Annotated[int, Field(ge=0)]] = {}
    max_age: Annotated[Duration, Field(ge=HOUR)] = 30 * DAY
    roots: Words = ("milan", "genoa", "turin", "intel")
    max_vmpl: int = 0
    tdx_statuses: Words = ("UpToDate",)

    def demands(self) -> Demands:
        # With no measurement yet, the other keys are still checked.
        measurements = self.measurements or ("00" * 48,)
        return Demands(
            measurements, self.min_tcb, self.max_age, self.roots, self.max_vmpl, self.tdx_statuses
        )

    def over(self, granted: Attestation) -> Attestation:
        """The keys that were set here, and the grant's for the rest."""
        own = {key: getattr(self, key) for key in self.model_fields_set}
        own["measurements"] = self.measurements or granted.measurements
        own["min_tcb"] = granted.min_tcb | self.min_tcb
        return granted.model_copy(update=own)

    def looser_keys(self, granted: Attestation) -> set[str]:
        own, least = self.over(granted).demands(), granted.demands()
        lists = ("measurements", "roots", "tdx_statuses")
        looser = {key: not getattr(own, key) <= getattr(least, key) for key in lists}
        looser |= {"max_age": own.max_age_s > least.max_age_s}
        looser |= {"max_vmpl": own.max_vmpl > least.max_vmpl}
        looser |= {f"min_tcb.{key}": own.min_tcb[key] < n for key, n in least.min_tcb.items()}
        return {f"attestation.{key}" for key in looser if looser[key]}

    @model_validator(mode="after")
    def _can_be_met(self) -> Attestation:
        try:
            if self.model_fields_set:
                self.demands()
        except BadInput as fault:
            raise ValueError(str(fault)) from None
        return self


class Link(Section):
    listen: HostAndPort | None = None
    hub: HostAndPort | None = None


class Deploy(Section):
    automatic: bool = True
    tolerance: Annotated[float, Field(ge=0)] = 0.1
    command: str | None = None


class Emcon(Section):
    command: str | None = None


class Resources(Section):
    threads: Annotated[int, Field(gt=0, le=1024)] | None = None
    memory: Annotated[Size, Field(ge=400_000_000)] | None = None
    veto_command: str | None = None
    veto_retry: Annotated[Duration, Field(ge=1, le=DAY)] = 300.0


class Settings(Section):
    privacy: Privacy = Field(default_factory=Privacy)
    training: Training = Field(default_factory=Training)
    codec: Codec = Field(default_factory=Codec)
    aggregation: Aggregation = Field(default_factory=Aggregation)
    push: Push = Field(default_factory=Push)
    attestation: Attestation = Field(default_factory=Attestation)
    link: Link = Field(default_factory=Link)
    deploy: Deploy = Field(default_factory=Deploy)
    emcon: Emcon = Field(default_factory=Emcon)
    resources: Resources = Field(default_factory=Resources)

    def for_fleet(self) -> dict[str, Any]:
        """What a hub tells its agents, with every default spelled out."""
        policy = self.model_dump(mode="json", include=set(FLEET_SECTIONS))
        if self.training.agents is None:
            del policy["training"]["agents"]
        policy["privacy"]["ceilings"] = {tier.value: self.privacy.ceiling(tier) for tier in Tier}
        return policy


def resolve(own: Mapping[str, Any], fleet: Mapping[str, Any] | None, source: str) -> Settings:
    """A node's own settings over its fleet's, except that privacy takes the stricter of each."""
    settings = validated(Settings, own, source)
    if fleet is None:
        return settings
    chosen = settings.model_dump(mode="json", exclude_unset=True)
    merged = chosen | {name: {**fleet[name], **chosen.get(name, {})} for name in FLEET_SECTIONS}
    privacy, granted = merged["privacy"], fleet["privacy"]
    privacy["delta"] = min(privacy["delta"], granted["delta"])
    privacy["ceilings"] = {
        tier: min(ceiling, privacy["ceilings"].get(tier, ceiling))
        for tier, ceiling in granted["ceilings"].items()
    }
    return validated(Settings, merged, source)


def normalised(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Keys as the docs spell them, whatever their case and whether with dashes or spaces."""
    plain: dict[str, Any] = {}
    for key, value in tree.items():
        name = re.sub(r"[\s-]", "_", key.strip().lower())
        if name in plain:
            raise BadInput(f"the setting {name} is given twice")
        plain[name] = _normalised_within(value)
    return plain


def _normalised_within(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_normalised_within, value))
    return normalised(value) if isinstance(value, dict) else value


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= (
            flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat


def validated[Model: BaseModel](
    model: type[Model], values: Mapping[str, Any], source: str, context: Any = None
) -> Model:
    """Check values from a file, and name the first key that is wrong."""
    try:
        return model.model_validate(values, context=context)
    except ValidationError as error:
        # A misspelt key also makes the right one missing, and is the better thing to name.
        fault = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    key = ".".join(str(part) for part in fault["loc"] if part != "[key]")
    if fault["type"] != "extra_forbidden":
        cause = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        cause = "this key is missing" if fault["type"] == "missing" else cause
        raise BadInput(f"{source}: {key + ': ' if key else ''}{cause}")
    nearest = difflib.get_close_matches(re.sub(r"\.\d+", "", key), list(_keys(model)), n=1)
    hint = f"; did you mean {nearest[0]}?" if nearest else ""
    raise BadInput(f"{source}: unknown key {key}{hint}")


def _keys(model: type[BaseModel]) -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield (key := field.alias or name)
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from (f"{key}.{inner}" for inner in _keys(kind))
