"""Checks that take longer than `status` may, each with its remedy."""

import stat
from collections.abc import Callable, Iterator

from edge_agent.agent import deployment
from edge_agent.errors import Failure
from edge_agent.faults import as_failure
from edge_agent.node import versions
from edge_agent.node.home import Home, is_hub
from edge_agent.views.outlook import Outlook
from edge_agent.views.status import status
from store import models, outbox, schema
from transport.bundle import bundle_id


def examine(home: Home) -> Iterator[dict[str, object]]:
    checks: list[Callable[[Home], str]] = [_keys, _store, _settings, _models, _records, _outbox]
    sound = True
    for check in checks:
        topic = check.__name__.strip("_")
        try:
            yield {"topic": topic, "ok": True, "message": check(home)}
        except Exception as error:
            if (failure := as_failure(error)) is None:
                raise
            yield {"topic": topic, "ok": False, "message": str(failure)}
            if check in (_store, _settings):
                sound = False
                break
    if sound:
        with home.read() as tx:
            warnings = status(Outlook.of(home, tx))["warnings"]
        yield from ({"topic": "advice", "ok": None, "message": each} for each in warnings)


def _keys(home: Home) -> str:
    if home.paths.identity.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise Failure(f"Other users can read the keys. Run: chmod 600 {home.paths.identity}")
    return f"Fingerprint {home.identity.public.fingerprint}."


def _store(home: Home) -> str:
    home.database.check()
    return "The database is whole."


def _settings(home: Home) -> str:
    with home.read() as tx:
        home.settings(tx)
    return "The settings are valid."


def _models(home: Home) -> str:
    with home.read() as tx:
        numbers = sorted(set(models.numbers(tx).values()))
        for number in numbers:
            versions.load(tx, tx.get(schema.versions, number=number))
        if numbers and not is_hub(tx) and not deployment.file_is_intact(home, tx):
            raise Failure(f"{home.paths.deployed} is not the deployed model. Restart the daemon.")
    return "Every model matches the hub's signed hash." if numbers else "There is no model yet."


def _records(home: Home) -> str:
    with home.read() as tx:
        blocks = [block for block in tx.all(schema.blocks) if block.file]
    for block in blocks:
        if not (home.paths.records / block.file).is_file():
            raise Failure(
                f"Block {block.id} has lost its file. Use `data remove`, then add it again."
            )
    return f"{sum(block.records for block in blocks):,} records are in place."


def _outbox(home: Home) -> str:
    with home.read() as tx:
        for row in outbox.pending(tx):
            if not outbox.is_unmasked(row) and bundle_id(tx.blob(row.blob_id)) != row.bundle_id:
                raise Failure(f"Bundle {row.id} is damaged. Use `outbox drop {row.id}`.")
    return "Every waiting bundle is whole."
