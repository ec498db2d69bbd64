"""A unit's own EMCON level names, from its policy file."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from edge_agent.errors import BadInput
from edge_agent.readers.settings import read_toml
from edge_agent.settings import Duration, Section, Size, Word, normalised, validated
from scheduler.emcon import NAMED_KINDS, RESTRICTED, Level, Mode


def _kinds(value: Any) -> tuple[str, ...]:
    names = value.split(",") if isinstance(value, str) else value
    if not isinstance(names, list):
        raise ValueError("give a list of kinds")
    known = {kind.removesuffix("s"): kind for kind in NAMED_KINDS}
    plain = [str(name).strip().lower().removesuffix("s") for name in names if str(name).strip()]
    if unknown := [name for name in plain if name not in known]:
        choices = ", ".join(NAMED_KINDS)
        raise ValueError(f"{unknown[0]!r} is not a kind of bundle; choose from {choices}")
    return tuple(known[name] for name in plain)


class Meaning(Section):
    means: Annotated[Mode, Word]
    bytes_per_hour: Size | None = None
    airtime_per_hour: Annotated[Duration, Field(gt=0)] | None = None
    kinds: Annotated[tuple[str, ...], BeforeValidator(_kinds)] | None = None


def level_from(name: str, meaning: Meaning, source: str) -> Level:
    """A restricted level that names no cap at all gets the usual ones."""
    caps = meaning.bytes_per_hour, meaning.airtime_per_hour, meaning.kinds
    if meaning.means != Mode.RESTRICTED and any(cap is not None for cap in caps):
        raise BadInput(f"{source}: only a restricted level has caps, and this is {meaning.means}")
    if meaning.means == Mode.RESTRICTED and all(cap is None for cap in caps):
        caps = RESTRICTED.bytes_per_hour, RESTRICTED.seconds_per_hour, None
    return Level(name, meaning.means, *caps)


def read_levels(path: Path) -> tuple[Level, ...]:
    tables = {key.lower(): value for key, value in read_toml(path).items()}
    if list(tables) != ["levels"] or not isinstance(tables["levels"], dict) or not tables["levels"]:
        raise BadInput(f"{path} must hold one [levels] table, and nothing else")
    levels: dict[str, Level] = {}
    for name, value in tables["levels"].items():
        fields = normalised(value) if isinstance(value, dict) else {"means": value}
        source = f"{path}, level {name}"
        level = level_from(name.strip(), validated(Meaning, fields, source), source)
        plain = level.name.casefold()
        if plain in levels or not plain or not plain.isprintable():
            raise BadInput(f"{path}: the level name {name!r} is empty, unprintable or given twice")
        if plain in tuple(Mode) and plain != level.mode:
            raise BadInput(f"{path}: the level {name} cannot be made to mean {level.mode}")
        levels[plain] = level
    return tuple(levels.values())
