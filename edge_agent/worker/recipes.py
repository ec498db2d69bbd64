"""The jobs that load a recipe: founding a fleet, joining one, and reading data for it."""

import hashlib
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from edge_agent.agent import data
from edge_agent.agent import enrol as agent_enrol
from edge_agent.codec.layout import Layout
from edge_agent.errors import BadInput, Refused
from edge_agent.hub import effects
from edge_agent.hub import enrol as hub_enrol
from edge_agent.hub.holdout import HeldOut
from edge_agent.learning import Stock
from edge_agent.node import enrolment, versions
from edge_agent.node.home import Home, is_hub, is_secure, require_agent, require_fleet
from edge_agent.privacy.randomness import KEY_BYTES, Randomness
from edge_agent.relay import enrol as relay_enrol
from edge_agent.tiers import Tier
from edge_agent.training import weights
from edge_agent.training.datasets import Dataset, read_dataset
from edge_agent.training.learner import RecipeLearner
from edge_agent.training.recipe import Recipe
from edge_agent.training.scaling import scaling_advice
from edge_agent.worker import due
from store import models, schema

SAMPLED_FOR_ADVICE = 32
_HOLDOUT_FILE = "holdout.records"


def learner_of(home: Home) -> RecipeLearner:
    with home.read() as tx:
        require_fleet(tx)
        stored, layout, frozen = tx.fact("recipe"), versions.layout_of(tx), versions.frozen_of(tx)
    if home.guest is None:
        recipe = Recipe(stored)
    elif home.guest.recipe:
        recipe = Recipe.from_file(home.guest.recipe)
    else:
        raise Refused("an attested hub runs only the recipe that `run --recipe` names")
    key = home.random_bytes(KEY_BYTES)
    learner = RecipeLearner(recipe, layout, frozen, Randomness(key))
    _seed_in_secret(key)
    return learner


def _seed_in_secret(key: bytes) -> None:
    """Undo any seeding by the recipe. Were dropout and augmentation known, a record would show
    that it was sampled by shifting the draws of all those after it."""
    seed = int.from_bytes(hashlib.blake2b(key=key, digest_size=8).digest())
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))
    torch.manual_seed(seed)


def found(
    home: Home,
    recipe_file: Path,
    settings: Mapping[str, Any],
    holdout: Path | None = None,
    label: str | None = None,
    authority: Path | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    recipe = Recipe.from_file(recipe_file)
    layout, values, frozen = weights.describe(recipe.build(seed))
    learner = RecipeLearner(recipe, layout, frozen, Randomness())
    facts: dict[str, Any] = {"recipe": recipe.stored, "classes": recipe.classes}
    facts["columns"] = recipe.columns
    dataset = read_dataset(recipe, holdout, label, None) if holdout else None
    if dataset:
        learner.clipper_for(learner.admit(dataset))
        facts["columns"] = dataset.columns or recipe.columns
        form = dataset.form.to_stored()
        facts["holdout"] = {"file": _HOLDOUT_FILE, "form": form, "records": len(dataset)}
    encoded = dataset.encoded(range(len(dataset))) if dataset else None
    hub_enrol.found(home, settings, (layout, values, frozen), facts, authority, encoded)
    due.score_on_holdout(home, lambda: learner)
    held_out = HeldOut.of(home, lambda: learner)
    with home.read() as tx:
        secure = is_secure(tx)
    return {
        "gap": held_out and effects.gap(held_out),
        "parameters": layout.parameters,
        "secure": secure,
        "fingerprint": home.identity.public.fingerprint,
    }


def join(home: Home, grant_file: Path, recipe_file: Path, hub: str | None = None) -> dict[str, Any]:
    with home.read() as tx:
        as_relay, holdout = is_hub(tx), tx.fact("holdout")
        blocks = [block for block in tx.all(schema.blocks) if block.file and not block.retired]
    authority, grant = enrolment.read_grant(grant_file, home.identity)
    recipe = Recipe.from_file(recipe_file)
    learner = RecipeLearner(recipe, Layout.from_wire(grant.layout), grant.frozen, Randomness())
    if recipe.classes != grant.classes:
        raise BadInput(
            f"the recipe's CLASSES are {recipe.classes}, and the fleet's {grant.classes}"
        )
    if recipe.columns and grant.columns and recipe.columns != grant.columns:
        raise BadInput(
            f"the recipe's COLUMNS are {recipe.columns}, and the fleet's {grant.columns}"
        )
    for block in blocks:
        refusal = f"block {block.id} does not suit this recipe; remove it first"
        _require_suited(learner, Stock.of(home.paths.records, block), refusal)
    if holdout:
        refusal = "this hub's held-out set does not suit this recipe"
        _require_suited(learner, Stock.held_out(home.paths.records, holdout), refusal)
    take = relay_enrol.join if as_relay else agent_enrol.join
    return take(home, authority, grant, recipe.stored, hub)


def _require_suited(learner: RecipeLearner, stock: Stock, refusal: str) -> None:
    try:
        learner.admit_stored(stock)
    except BadInput as fault:
        raise BadInput(f"{refusal}: {fault}") from None


def add_data(
    home: Home, learner: RecipeLearner, path: Path, tier: Tier | None, label: str | None = None
) -> dict[str, Any]:
    with home.read() as tx:
        require_agent(tx)
    return add_dataset(home, learner, _read(home, learner, path, label), path.name, tier)


def add_dataset(
    home: Home, learner: RecipeLearner, dataset: Dataset, source: str, tier: Tier | None
) -> dict[str, Any]:
    sample = range(min(len(dataset), SAMPLED_FOR_ADVICE))
    feeder = learner.admit(dataset)
    advice = scaling_advice(learner.model, feeder, dataset.inputs(sample), dataset.targets[sample])
    with home.write() as tx:
        key = tx.fact("record_key")
        if dataset.columns:
            # Later files may have their columns in another order.
            tx.set_fact("columns", dataset.columns)
    form = dataset.form.to_stored()
    return data.add(home, source, tier, form, dataset.hashes(key), dataset.encoded) | {
        "advice": advice
    }


def evaluate(
    home: Home, learner: RecipeLearner, path: Path, slot: models.Slot, label: str | None = None
) -> dict[str, Any]:
    dataset = _read(home, learner, path, label)
    with home.read() as tx:
        version = models.held_in(tx, slot)
        values = versions.load(tx, version).weights()
    found = learner.score_dataset(values, dataset)
    figures = {"loss": float(found.losses.mean()), found.measure: found.summary}
    return {"slot": slot, "version": version.number, "records": len(dataset), **figures}


def _read(home: Home, learner: RecipeLearner, path: Path, label: str | None) -> Dataset:
    with home.read() as tx:
        columns = tx.fact("columns")
    return read_dataset(learner.recipe, path, label, columns)
