"""Everything that a fleet writes, as stories. Each work starts from what the last one left."""

import random
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edge_agent.agent import deployment
from edge_agent.node import enrolment, versions
from scheduler.emcon import Mode
from store import models, schema
from tests.support import RECIPE, blobs, recipe_of, rows, slots
from transport import courier
from transport.erasure import Layout, Position
from transport.lineage import Lineage
from transport.shelf import Shelf

# Its updates and models take several datagrams.
_WIDE = recipe_of("nn.Sequential(nn.Linear(8, 100), nn.ReLU(), nn.Linear(100, 3))")
_FROZEN = recipe_of(
    "nn.Sequential(nn.Linear(8, 256).requires_grad_(False), nn.Tanh(),"
    " nn.Linear(256, 30).requires_grad_(False), nn.Linear(30, 3))"
)
_ARCHIVES = Path(__file__).parents[1] / "upgrades"


class Work(NamedTuple):
    """One with no `done` only sets the scene. One that is `once` is repeated only if not done."""

    name: str
    do: Callable
    done: Callable | None = None
    once: bool = False
    unattended: bool = False  # Nobody would repeat it, so it must outlive one error by itself.


def command(name, *words, done=None, once=False):
    """A word that is a Path lies on the site's disk, unless it is absolute."""

    def do(site):
        site.run(name, *(site / word if isinstance(word, Path) else word for word in words))

    title = " ".join(word.name if isinstance(word, Path) else str(word) for word in words)
    return Work(f"{name}: {title.partition(' --')[0]}", do, done, once)


def untested(*works):
    return [work._replace(done=None) for work in works]


def fact(home, key):
    with home.read() as tx:
        return tx.fact(key)


def found(site, name, recipe=RECIPE, secure=False, holdout=False):
    config = site.inputs / f"{name}.toml"
    config.write_text(f"training.steps = 2\naggregation.secure = {str(secure).lower()}")
    (site.inputs / "recipe.py").write_text(recipe)
    words = ["--recipe", site.inputs / "recipe.py", "--config", config]
    words += ["--listen", "127.0.0.1:4720", *["--authority", Path("authority.key")] * secure]
    words += ["--holdout", records(site, "holdout")] * holdout

    def done(site):
        home = site[name]
        if not home.exists:
            return False
        assert (site / "authority.key" if secure else home.paths.authority).stat().st_size
        assert home.own_settings()["training"]["steps"] == 2
        if holdout:
            assert (home.paths.records / fact(home, "holdout")["file"]).stat().st_size
        return slots(home)["global"] == 0 and home.orders.read().orders.level.mode == Mode.OPEN

    return command(name, "hub", "init", *words, done=done, once=True)


def enrolling(site, name, hub="hub", *options):
    request, grant = Path(f"{name}.request"), Path("grants", "new", f"{name}.grant")

    def asked(site):
        asking = (site / request).exists() and enrolment.read_request(site / request)
        return asking and asking.lineage == Lineage.of(site[name].identity)

    def granted(site):
        if not (site / grant).exists():
            return False
        enrolment.read_grant(site / grant, site[name].identity)
        return rows(site[hub], "members", peer_id=site[name].identity.public.node_id)

    def joined(site):
        is_relay = fact(site[name], "role") == "hub"
        return fact(site[name], "hub_id") and (is_relay or deployed(name, 0)(site))

    return [
        command(name, "init", "--name", name, "--out", request, done=asked),
        command(hub, "hub", "enroll", request, "--out", grant.parent, *options, done=granted),
        command(name, "join", grant, "--recipe", site.inputs / "recipe.py", done=joined),
    ]


def records(site, name):
    x, y = blobs(70, seed=list(name.encode()))
    np.savez(site.inputs / f"{name}.npz", x=x, y=y)
    return site.inputs / f"{name}.npz"


def holding(name, *sizes):
    """The blocks with these numbers of records are all that there is, in the ledger and on disk."""

    def done(site):
        blocks = [block for block in rows(site[name], "blocks") if block.file]
        files = {path.name.partition(".")[0] for path in site[name].paths.records.iterdir()}
        claimed = {block.file.partition(".")[0] for block in blocks}
        return tuple(block.records for block in blocks) == sizes and files == claimed

    return done


def add(site, name):
    path = records(site, name)
    return command(name, "data", "add", path, "--tier", "unclassified", done=holding(name, 70))


def train(name, runs=1):
    def done(site):
        charged = len(rows(site[name], "charges"))
        assert charged <= runs, "a run was charged twice"
        return len(rows(site[name], "runs", state="finished")) == charged == runs

    return command(name, "train", done=done, once=True)


def deployed(name, number):
    def done(site):
        path = site[name].paths.deployed
        with site[name].read() as tx:
            version = models.version_in(tx, models.Slot.DEPLOYED)
            return (
                version.number == number
                and not deployment.is_unpublished(tx)
                and path.read_bytes() == versions.export(tx, version)
            )

    return done


def at_version(name, number):
    def done(site):
        assert slots(site[name])["global"] <= number, "a round was closed twice"
        return slots(site[name])["global"] == number

    return done


def has(name, table, count=1, **where):
    return lambda site: len(rows(site[name], table, **where)) == count


def carry(sender, recipient, done=None):
    """Each node has one stick, so an export also erases what the last one left."""
    stick = Path(f"{sender}-stick")

    def written(site):
        ids = (site[name].identity.public.node_id for name in (sender, recipient))
        folder = courier.place(site / stick, *ids, "").parent
        sizes = {path.stem.partition("-")[2]: path.stat().st_size for path in folder.glob("[!.]*")}
        wanted = {"state": "waiting", "peer_id": site[recipient].identity.public.node_id}
        waiting = [row for row in rows(site[sender], "outbox", **wanted) if row.sealing]
        return sizes and all(sizes.get(f"{row.id:08}") == row.bytes for row in waiting)

    return [
        command(sender, "courier", "export", stick, done=done and written),
        command(recipient, "courier", "import", stick, done=done),
    ]


def link(title, until):
    return Work(title, lambda site: site.link("truck", "hub", until), until, unattended=True)


def emcon(level, *options, mode, timed=0):
    def done(site):
        orders = site["truck"].orders.read().orders
        return orders.level.mode == mode and len(orders.timed) >= timed

    work = command("truck", "emcon", "set", level, *options, done=done)
    return work._replace(name=" ".join([work.name, *options]))


def rotate(name):
    def done(site):
        site[name].reload_keys()
        return Lineage.of(site[name].identity).generation == 1

    return command(name, "keys", "rotate", done=done, once=True)


def by_courier(site):
    return [
        found(site, "hub", holdout=True),
        *enrolling(site, "truck"),
        add(site, "truck"),
        train("truck"),
        *carry("truck", "hub", at_version("hub", 1)),
        *untested(command("truck", "config", "set", "deploy.tolerance", 1)),
        *carry("hub", "truck", deployed("truck", 1)),
        command("truck", "model", "rollback", done=deployed("truck", 0), once=True),
        command("truck", "model", "deploy", done=deployed("truck", 1)),
        command("hub", "hub", "rollback", 0, done=at_version("hub", 2), once=True),
        emcon("silent", mode=Mode.SILENT),
        emcon("open", mode=Mode.OPEN),
        emcon("silent", "--for", "6h", mode=Mode.SILENT, timed=1),
        command("truck", "data", "remove", 1, done=holding("truck"), once=True),
    ]


def by_link(site):
    def followed(site):
        return all(rows(site[name], "peers")[0].chain for name in ("hub", "truck"))

    window = ["window", "add", "--always", "--rate", "64kbit", "--datagram", "200"]
    return [
        *untested(found(site, "hub", _WIDE), *enrolling(site, "truck"), add(site, "truck")),
        *untested(train("truck"), command("truck", *window)),
        link("link: an update goes up", has("truck", "outbox", kind="update", state="delivered")),
        command("hub", "hub", "aggregate", done=at_version("hub", 1)),
        link("link: a model comes down", has("hub", "members", held_version=1)),
        rotate("truck"),
        rotate("hub"),
        link("link: new keys cross", followed),
        Work("shelf: half of a long bundle", _shelve, _is_shelved),
    ]


def through_a_relay(site):
    return [
        *untested(found(site, "hub"), found(site, "relay")),
        *enrolling(site, "relay", "hub", "--speaks-for", 5),
        *untested(*enrolling(site, "truck", "relay"), add(site, "truck"), train("truck")),
        *carry("truck", "relay", has("relay", "updates")),
        command("relay", "hub", "aggregate", done=has("relay", "outbox", kind="update")),
        *carry("relay", "hub", at_version("hub", 1)),
        *carry("hub", "relay", at_version("relay", 1)),
        *carry("relay", "truck", has("truck", "outbox", kind="update", state="counted")),
    ]


def in_a_secure_round(site):
    """The last member's contacts are the ones that move the round on."""
    *others, last = names = [f"truck-{number}" for number in range(4)]
    works = [found(site, "hub", secure=True)]
    for name in names:
        joining = enrolling(site, name, "hub", "--authority", Path("authority.key"))
        works += untested(*joining, add(site, name), train(name))

    def contact(name, taken=None, answered=None):
        return [*carry("hub", name, taken), *carry(name, "hub", answered)]

    def heard(name, kind, count=1):
        return has(name, "inbox", count, kind=kind)

    for name in names:
        works += contact(name)
    for name in others:
        works += contact(name)
    works += contact(last, heard(last, "invitation"), has("hub", "updates", 4))
    for name in others[1:]:
        works += contact(name)
    return works + contact(last, heard(last, "roll"), at_version("hub", 1))


def with_frozen_features(site):
    def kept(site):
        assert list(site["truck"].paths.records.glob("*.features"))

    return [
        *untested(found(site, "hub", _FROZEN), *enrolling(site, "truck"), add(site, "truck")),
        train("truck"),
        *untested(train("truck", 2)),
        Work("features were kept", kept),
        command("truck", "data", "remove", 1, done=holding("truck"), once=True),
    ]


def from_old_homes(site):
    def unpack(archive, but):
        def do(site):
            site.restore({})
            with tarfile.open(_ARCHIVES / archive) as file:
                file.extractall(site.folder, filter="data")
            for home in site.homes():
                if home is not site[but]:
                    home.database.check()

        def done(site):
            with site[but].read() as tx:
                query = "SELECT version_num FROM alembic_version"
                return tx.connection.exec_driver_sql(query).scalar() == schema.REVISION

        migrate = command(but, "status", done=done)
        return Work(f"unpack {archive}", do), migrate._replace(name=f"{but}: migrate {archive}")

    return [*unpack("schema-0001.tar.xz", "hub"), *unpack("schema-0003.tar.xz", "truck")]


_SYMBOL_BYTES, _SHELVED = 1000, 24
_LAYOUT = Layout(bytes(8), 2 * _SHELVED * _SYMBOL_BYTES, _SYMBOL_BYTES)
_BUNDLE = random.Random(0).randbytes(_LAYOUT.size)
_SENDER = bytes(8)


def _shelve(site):
    shelf = Shelf(site["hub"].paths.incoming)
    shelf.discard(_SENDER, _LAYOUT.bundle_id)  # What a failed sync lost is only asked for again.
    partial = shelf.partial(_SENDER, _LAYOUT)
    for number in range(_SHELVED):
        symbol = _BUNDLE[number * _SYMBOL_BYTES :][:_SYMBOL_BYTES]
        partial.add(Position(*divmod(number, _LAYOUT.block_symbols)), symbol)
    shelf.flush()


def _is_shelved(site):
    partial = Shelf(site["hub"].paths.incoming).find(_SENDER, _LAYOUT)
    for offset, data in partial.stretches() if partial else ():
        assert _BUNDLE[offset:].startswith(data), "the shelf holds bytes that never arrived"
    return partial and partial.symbols == _SHELVED


STORIES = {
    story.__name__: story
    for story in (
        by_courier,
        by_link,
        through_a_relay,
        in_a_secure_round,
        with_frozen_features,
        from_old_homes,
    )
}
