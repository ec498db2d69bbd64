"""The scenario file. Its times are durations from the start."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from edge_agent.errors import BadInput
from edge_agent.hub.enrol import NO_SECURE_RELAYS
from edge_agent.node.enrolment import check_name
from edge_agent.readers.elements import read_satellites
from edge_agent.readers.levels import Meaning, level_from
from edge_agent.readers.settings import read_toml
from edge_agent.settings import (
    Count,
    Duration,
    Positive,
    Rate,
    Section,
    Share,
    Size,
    Word,
    normalised,
    resolve,
    validated,
)
from edge_agent.tiers import Tier, parse_tier
from scheduler.emcon import Level, Mode
from scheduler.passes import Passes, parse_site
from scheduler.times import parse_time
from scheduler.units import DAY
from scheduler.windows import Always, Radio, Repeating, Rule

MOST_AGENTS, MOST_RELAYS = 500, 100
USUAL_START = parse_time("2027-01-01T00:00Z", 0)


def _beside_scenario(path: Path, info: ValidationInfo) -> Path:
    return Path(info.context or "") / path.expanduser()


def _name(text: str) -> str:
    try:
        return check_name(text)
    except BadInput as fault:
        raise ValueError(str(fault)) from None


File = Annotated[Path, AfterValidator(_beside_scenario)]
Length = Annotated[Duration, Field(ge=1)]
Often = Annotated[float, Field(ge=0, le=100)]


class Model(Section):
    parameters: Annotated[Count, Field(le=25_000_000)] | None = None
    recipe: File | None = None
    data: File | None = None
    test_data: File | None = None
    holdout: File | None = None
    label: str | None = None
    dirichlet: Positive = 1.0
    run_time: Duration = 120.0

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.parameters is None) == (self.recipe is None):
            raise ValueError("give either parameters, or recipe with data")
        scored = self.test_data or self.holdout
        if (self.recipe is None) != (self.data is None) or (scored and not self.recipe):
            raise ValueError("recipe and data go together")
        return self


class Windows(Section):
    rate: Rate
    length: Length | None = None
    every: Annotated[Duration, Field(ge=5)] | None = None
    first: Duration = 0.0
    staggered: bool = True
    always: bool = False
    satellites: File | None = None
    site: str | None = None
    mask: float = 10.0
    allowance: Size | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        pairs = [(self.length, self.every), (self.satellites, self.site)]
        kinds = [self.always, *(None not in pair for pair in pairs)]
        if kinds.count(True) != 1 or any(pair.count(None) == 1 for pair in pairs):
            raise ValueError("give length and every, or satellites and site, or always = true")
        return self

    def for_agent(self, start: float, turn: float, round_trip: float) -> tuple[Rule, Radio]:
        """`turn`, from 0 to 1, is the agent's place in its group."""
        radio = Radio(self.rate, round_trip or None, byte_allowance=self.allowance)
        if self.length and self.every:
            first = start + self.first + turn * self.every * self.staggered
            return Repeating(first, self.length, self.every), radio
        if self.satellites and self.site:
            satellites = read_satellites(self.satellites, None)
            return Passes(satellites, parse_site(self.site), self.mask), radio
        return Always(), radio


class Link(Section):
    round_trip: Annotated[Duration, Field(le=60)] = 0.7
    loss: Share = 0.0
    burst: Annotated[float, Field(ge=1)] = 1.0
    duplication: Share = 0.0
    reordering: Share = 0.0
    missed_windows: Share = 0.0


class Spell(Section):
    """With no length it lasts to the end."""

    start: Annotated[Duration, Field(alias="from")] = 0.0
    length: Annotated[Length | None, Field(alias="for")] = None


class Order(Spell, Meaning):
    means: Annotated[Mode, Word, Field(alias="level")] = Mode.SILENT
    every: Length | None = None
    announced: bool = True

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.level.mode == Mode.OPEN:
            raise ValueError("an order is silent or restricted")
        if self.every and not (self.announced and self.length and self.length <= self.every):
            raise ValueError("an order that repeats is announced, and lasts no longer than every")
        return self

    @property
    def level(self) -> Level:
        return level_from(self.means.value, self, "the order")


class Uplink(Section):
    """How an agent or a relay reaches its hub: the top one, unless `relay` names another."""

    name: Annotated[str, AfterValidator(_name)]
    relay: str | None = None
    windows: list[Windows] = Field(default_factory=list)
    link: Link = Field(default_factory=Link)
    emcon: list[Order] = Field(default_factory=list)
    offline: list[Spell] = Field(default_factory=list)
    courier_every: Annotated[Duration, Field(ge=3 * 3600)] | None = None
    revoked_at: Duration | None = None


class Relay(Uplink):
    speaks_for: Count | None = None


class Group(Uplink):
    name: Annotated[str, AfterValidator(_name)] = "agent"
    count: Count = 1
    tier: Annotated[Tier, BeforeValidator(lambda text: parse_tier(str(text)))] = Tier.SECRET
    records: Annotated[int, Field(ge=0, le=10**6)] | None = None
    records_per_day: Annotated[int, Field(ge=0, le=10**5)] = 0

    @property
    def names(self) -> list[str]:
        return [f"{self.name}-{place + 1}" for place in range(self.count)]


class Faults(Section):
    """How often each strikes an agent or a relay in a day."""

    until: Duration
    restarts: Often = 1.0
    hub_restarts: Often = 0.2
    cuts: Often = 0.5
    lost_receipts: Often = 0.5
    clock_steps: Often = 0.3
    silences: Often = 0.3
    reimports: Often = 0.2
    rollbacks: Often = 0.1
    strangers: Often = 1.0
    rotations: Often = 0.1
    lost_sticks: Often = 0.1
    late_sticks: Often = 0.1
    duplicated_sticks: Often = 0.1
    reordered_sticks: Often = 0.1
    damaged_sticks: Often = 0.1
    round_restarts: Often = 0.3
    round_dropouts: Often = 0.1


class Scenario(Section):
    days: Annotated[float, Field(gt=0, le=3660)]
    start: Annotated[float, BeforeValidator(lambda text: parse_time(str(text), 0))] = USUAL_START
    model: Model
    settings: dict[str, Any] = Field(default_factory=dict)
    relays: Annotated[list[Relay], Field(max_length=MOST_RELAYS)] = Field(default_factory=list)
    agents: Annotated[list[Group], Field(min_length=1)]
    faults: Faults | None = None

    @model_validator(mode="after")
    def _possible(self) -> Self:
        settings = resolve(self.settings, None, "settings")
        if settings.deploy.command or settings.emcon.command or settings.resources.veto_command:
            raise ValueError("a simulation runs no commands; take them out of its settings")
        if sum(group.count for group in self.agents) > MOST_AGENTS:
            raise ValueError(f"a simulation holds at most {MOST_AGENTS} agents")
        if len({group.name.casefold() for group in self.agents}) < len(self.agents):
            raise ValueError("each group of agents needs a name of its own")
        if self.faults and self.faults.until >= self.days * DAY:
            raise ValueError("faults must end before the last day, so that recovery can be checked")
        if self.relays and settings.aggregation.secure:
            raise ValueError(NO_SECURE_RELAYS)
        return self

    @model_validator(mode="after")
    def _a_tree(self) -> Self:
        taken = {"hub", *(name.casefold() for group in self.agents for name in group.names)}
        listed: set[str | None] = {None}
        for each in (*self.relays, *self.agents):
            if each.relay not in listed:
                raise ValueError(
                    f"{each.name} reports to {each.relay}, so that must be one of the relays, "
                    "and be listed before any relay below it"
                )
            if isinstance(each, Relay):
                if each.name.casefold() in taken:
                    raise ValueError(f"the relay {each.name} needs a name of its own")
                taken.add(each.name.casefold())
                listed.add(each.name)
        return self

    def agents_below(self, relay: Relay) -> int:
        own = sum(group.count for group in self.agents if group.relay == relay.name)
        return own + sum(self.agents_below(r) for r in self.relays if r.relay == relay.name)


def read_scenario(path: Path) -> Scenario:
    return validated(Scenario, normalised(read_toml(path)), str(path), context=path.parent)
