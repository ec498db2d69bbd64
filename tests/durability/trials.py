"""One work, cut short or failed at each of its calls, and what must be true afterwards."""

import errno
import hashlib
import random
import re
import sqlite3
import traceback
from collections import Counter
from contextlib import closing, contextmanager

from edge_agent.faults import as_failure
from tests.durability import disk, promises

_FOR_EVER = 10**9
_RANDOM_CUTS = 2


class Trial:
    """Making one does the work once, whole, and leaves the disk as the tree `after`."""

    def __init__(self, site, work, before):
        self._site, self._work, self._before = site, work, before
        self.totals, self.faults = Counter(), []
        self._random = random.Random(work.name)
        site.restore(before)
        self._known = promises.achieved(site.homes())
        site.restore(before)
        with disk.recording(site.folder) as self.calls:
            work.do(site)
        self.after, self._told = disk.read_tree(site.folder), site.told
        self._disk = disk.Disk(before, self.calls)
        self._require_all_was_seen(self._disk)
        assert work.done(site), f"{work.name} fails with no fault"
        self._told.append((self._disk.end, promises.achieved(site.homes())))
        self.totals["calls"] = len(self.calls)

    def cut_power(self, most=_FOR_EVER):
        """After each call, and always after the last."""
        seen, recovered = set(), set()
        for point in (*self._some(most), self._disk.end):
            facts = self._known.union(*(each for at, each in self._told if at <= point))
            is_over = point == self._disk.end
            for kept, keeps in self._ways_to_cut():
                tree = self._disk.after_cut(point, keeps)
                self.totals["cuts"] += 1
                if not _is_new(seen, tree, len(facts), is_over):
                    continue
                self.totals["disks"] += 1
                with self._noting(f"a cut before {self._call(point)} that keeps {kept}"):
                    self._site.restore(tree)
                    if _is_new(recovered, _rolled_back(self._site.folder), len(facts), is_over):
                        self.totals["recoveries"] += 1
                        self._site.restore(tree)
                        self._require_sound(facts, is_over)
                        if self._repeat():
                            promises.require_all(self._site.homes())

    def fail_calls(self, most=_FOR_EVER):
        """The disk fails one call, or all from there on, which leaves it as a kill would."""
        for at in self._some(most):
            ways = [(1, errno.EIO), (_FOR_EVER, self._random.choice([errno.EIO, errno.ENOSPC]))]
            if self.calls[at].kind == "write" or most < _FOR_EVER:
                ways = [self._random.choice(ways)]
            for count, error in ways:
                self.totals["errors"] += 1
                how = errno.errorcode[error] + " and all after" * (count > 1)
                with self._noting(f"{how} at {self._call(at)}"):
                    self._fail(range(at, at + count), error)

    def _fail(self, failing, error):
        """The work is repeated if it failed, and then the power goes."""
        site, failure = self._site, None
        site.restore(self._before)
        with disk.recording(site.folder, failing, error) as calls:
            try:
                self._work.do(site)
            except Exception as raised:
                if (failure := as_failure(raised)) is None:
                    raise
        told, is_over = [*site.told], True
        if failure:
            assert not (self._work.unattended and len(failing) == 1), failure
            if "now silent" in str(failure):
                assert site["truck"].orders.read().orders.level.name == "silent", failure
            with disk.recording(site.folder) as repeated:
                self._require_sound(self._known, is_over=False)
                is_over = self._repeat()
            calls += repeated
        recorded = disk.Disk(self._before, calls)
        self._require_all_was_seen(recorded)
        for point, facts in told:
            if point > failing.start:
                site.restore(recorded.after_cut(point, lambda _: False))
                promises.require_kept(facts, site.homes())
        site.restore(recorded.after_cut(recorded.end, lambda _: False))
        self._require_sound(self._known, is_over)

    def _require_sound(self, facts, is_over):
        homes = self._site.homes()
        promises.require_all(homes)
        promises.require_kept(facts, homes)
        assert not is_over or self._work.done(self._site), "it was reported done, and is not"

    def _repeat(self):
        """Returns whether it was repeated."""
        if self._work.once and self._work.done(self._site):
            return False
        self._work.do(self._site)
        assert self._work.done(self._site), "repeating the work does not finish it"
        return True

    def _require_all_was_seen(self, recorded):
        replayed = recorded.after_cut(recorded.end, lambda _: True)
        assert replayed == disk.read_tree(self._site.folder), "shim.c has missed a call"

    def _ways_to_cut(self):
        yield "nothing", lambda _: False
        yield "everything", lambda _: True
        yield "only names", lambda change: isinstance(change.edit, dict)
        yield "only contents", lambda change: not isinstance(change.edit, dict)
        # Each home and stick is on a machine of its own.
        for place in sorted({"".join(call.path.parts[:1]) for call in self.calls}):
            yield f"all but {place}", lambda change, place=place: change.place != place
        for _ in range(_RANDOM_CUTS):
            share = self._random.random()
            yield f"{share:.0%}", lambda _, share=share: self._random.random() < share

    def _some(self, most):
        return sorted(self._random.sample(range(len(self.calls)), min(most, len(self.calls))))

    def _call(self, at):
        return f"call {at}, {self.calls[at]}" if at < len(self.calls) else "the next work"

    @contextmanager
    def _noting(self, where):
        try:
            yield
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            what = f"{type(error).__name__} in {place.name}: {error}"
            self.faults.append(f"{self._work.name}: {where}: {what}")


def _is_new(seen, *state):
    digest = hashlib.sha256(repr(state).encode()).digest()
    return digest not in seen and not seen.add(digest)


def _rolled_back(folder):
    """What matters of the disk once SQLite has played its journals. Many cuts come to the same.

    Nothing reads a partial file or a journal that SQLite has passed over, so only their names do.
    """
    for journal in folder.glob("*/*-journal"):
        if (database := journal.with_name(journal.name.removesuffix("-journal"))).exists():
            with closing(sqlite3.connect(database)) as connection:
                connection.execute("PRAGMA schema_version")
    unread = re.compile(r".*(\.partial|-journal)")
    return [
        (path, path.is_file() and not unread.fullmatch(path.name) and path.read_bytes())
        for path in sorted(folder.rglob("*"))
    ]
