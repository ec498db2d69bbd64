import os
from functools import cache
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_agent.errors import BadInput
from edge_agent.node.enrolment import make_voucher
from edge_agent.node.messages import Descriptor, Seat
from edge_agent.secure import protocol, ring, sharing, terms
from edge_agent.secure.protocol import Round
from transport.identity import Identity, PublicIdentity
from transport.lineage import Lineage

AUTHORITY, HUB_ID = Identity.generate(), bytes(8)


def seat(member, authority=AUTHORITY, hub_id=HUB_ID, name=None):
    voucher = make_voucher(authority, hub_id, name or member.public.fingerprint, member.public)
    return Seat(member.public.to_bytes(), voucher)


def read(roster, bits=5, smallest=4):
    descriptor = Descriptor(1, os.urandom(16), roster, bits, 0.1, None, 0, bytes(8), 0, b"")
    return Round.vouched(descriptor, AUTHORITY.public, HUB_ID, smallest)


class Cohort:
    """Every member has masked; the test says whose uploads arrive."""

    def __init__(self, size, count=4001, bits=5, seed=0):
        self.members = [Identity.generate() for _ in range(size)]
        self.round = read(list(map(seat, self.members)), bits)
        reach = self.round.reach
        self.plain = np.random.default_rng(seed).integers(-reach, reach + 1, (size, count))
        self.plain[:, :2] = [reach, -reach][:count]
        masked = [
            protocol.mask(self.round, member, values, os.urandom)
            for member, values in zip(self.members, self.plain, strict=True)
        ]
        self.uploads = [ring.unpack(payload, count, bits) for payload, _ in masked]
        self.maskings = [masking for _, masking in masked]

    def witnesses(self, uploaders, member):
        return [protocol.witness(each, self.maskings[each], member) for each in uploaders]

    def answer(self, member, uploaders):
        witnesses = self.witnesses(uploaders, member)
        return protocol.release(self.round, [self.members[member].opener], witnesses)

    def unmask(self, uploaders, answers):
        total = sum(self.uploads[each] for each in uploaders)
        commitments = {each: self.maskings[each].commitments for each in uploaders}
        return protocol.unmask(self.round, total, commitments, answers)

    def pair_masks(self, member, others):
        seeds = (protocol._pair_seed(self.round, self.members[other], member) for other in others)
        return [(s, -protocol._sign(member, o)) for s, o in zip(seeds, others, strict=True)]


cohort_of = cache(Cohort)


def quorums(size):
    sizes = range(protocol.threshold(size), size + 1)
    return [chosen for each in sizes for chosen in combinations(range(size), each)]


def is_uniform_noise_over(values, plain, bits=5):
    """What is left after taking the update away is spread evenly over the ring."""
    left = (values - plain.astype(np.uint16)) % 2**bits
    counts, expected = np.bincount(left, minlength=2**bits), len(values) / 2**bits
    return ((counts - expected) ** 2 / expected).sum() < 120  # χ² with 31 degrees


@pytest.mark.parametrize("size", [4, 5, 6])
def test_the_sum_is_exact_for_every_pattern_of_dropouts_at_both_contacts(size):
    cohort = cohort_of(size)
    for uploaders in quorums(size):
        answers = {member: cohort.answer(member, uploaders) for member in range(size)}
        for answering in quorums(size):
            found = cohort.unmask(uploaders, {member: answers[member] for member in answering})
            assert (found == cohort.plain[list(uploaders)].sum(0)).all()


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(7, 11), st.integers(1, 70), st.integers(5, 16), st.data())
def test_the_sum_is_exact_for_larger_cohorts_and_any_width(size, count, bits, data):
    cohort = Cohort(size, count, bits, seed=count)
    some = st.sets(st.integers(0, size - 1), min_size=protocol.threshold(size)).map(sorted)
    uploaders, answering = data.draw(some), data.draw(some)
    answers = {member: cohort.answer(member, uploaders) for member in answering}
    assert (cohort.unmask(uploaders, answers) == cohort.plain[uploaders].sum(0)).all()


def test_one_share_too_few_gives_no_sum():
    cohort = cohort_of(6)
    assert cohort.unmask(range(6), {m: cohort.answer(m, range(6)) for m in range(4)}) is None


@pytest.mark.parametrize("size", [4, 5, 6])
def test_a_late_upload_stays_masked_after_its_pair_masks_are_removed(size):
    cohort = cohort_of(size)
    for late in range(size):
        uploaders = [member for member in range(size) if member != late]
        answers = {member: cohort.answer(member, uploaders) for member in range(size)}
        stripped, recovery = cohort.uploads[late].copy(), sharing.Recovery(cohort.round.threshold)
        for place, uploader in enumerate(uploaders):
            at = int(late > uploader)
            shares = {m: protocol._share(answer[place], at) for m, answer in answers.items()}
            seed = recovery.seed(shares, cohort.maskings[late].commitments[uploader])
            ring.add_masks(stripped, [(seed, -protocol._sign(late, uploader))])
        assert is_uniform_noise_over(stripped, cohort.plain[late])

        # Only its self mask is left, whose shares were never released.
        opened = {m: self_share(cohort, late, m) for m in range(size)}
        assert not any(share in b"".join(answers[m]) for m, share in opened.items())
        own = recovery.seed(opened, cohort.maskings[late].commitments[late])
        ring.add_masks(stripped, [(own, -1)])
        assert (ring.signed(stripped, 5) == cohort.plain[late]).all()


def self_share(cohort, uploader, member):
    return cohort.answer(member, range(len(cohort.members)))[uploader]


def test_an_uploader_stays_masked_after_all_that_the_hub_is_given_is_removed():
    cohort, uploaders = cohort_of(6), range(5)
    shares = {member: self_share(cohort, 0, member) for member in uploaders}
    own = sharing.Recovery(5).seed(shares, cohort.maskings[0].commitments[0])
    stripped = cohort.uploads[0].copy()
    ring.add_masks(stripped, [(own, -1), *cohort.pair_masks(0, [5])])
    assert is_uniform_noise_over(stripped, cohort.plain[0])
    ring.add_masks(stripped, cohort.pair_masks(0, [1, 2, 3, 4]))
    assert not is_uniform_noise_over(stripped, cohort.plain[0])


@pytest.mark.parametrize("size", range(4, 32))
def test_a_hub_that_tells_each_member_another_set_cannot_gather_all_masks_of_one(size):
    needed = protocol.threshold(size)
    # Those that release its self mask each release at most this many of its pair masks,
    assert size * (size - needed) < needed * (size - 1)
    # and the rest are too few to give one from the other end.
    assert size - needed < needed


def test_masks_are_new_in_each_round():
    cohort = cohort_of(4)
    again = read(cohort.round.descriptor.roster)
    _, masking = protocol.mask(again, cohort.members[0], cohort.plain[0], os.urandom)
    assert not set(masking.commitments) & set(cohort.maskings[0].commitments)


@pytest.mark.parametrize("spoil", [lambda s: bytes(len(s)), lambda s: s[:-1], lambda s: b""])
@pytest.mark.parametrize("liar", [0, 5])
def test_one_members_bad_shares_are_noticed_and_others_make_up_for_them(spoil, liar):
    cohort = cohort_of(6)
    answers = {member: cohort.answer(member, range(6)) for member in range(6)}
    answers[liar] = list(map(spoil, answers[liar]))
    assert (cohort.unmask(range(6), answers) == cohort.plain.sum(0)).all()
    del answers[2]
    assert cohort.unmask(range(6), answers) is None


def test_a_member_refuses_a_roster_that_is_small_invented_or_padded():
    members = cohort_of(5).members
    honest, stranger = list(map(seat, members)), Identity.generate()
    rosters = {
        "has 3 members": honest[:3],
        "has 1 members": honest[:1],
        "does not vouch": [*honest[:3], seat(stranger, authority=stranger)],
        "not vouch for": [*honest[:3], seat(stranger, hub_id=b"otherhub")],
        "key does not": [*honest[:3], honest[3]._replace(lineage=stranger.public.to_bytes())],
        "bad keys": [*honest[:3], honest[3]._replace(lineage=honest[3].lineage + bytes(128))],
        "a member twice": [*honest[:3], honest[0]],
        "member twice": [*honest[:2], seat(stranger, name="Van"), seat(members[2], name="van")],
    }
    for reason, roster in rosters.items():
        with pytest.raises(BadInput, match=reason):
            read(roster)
    with pytest.raises(BadInput, match="fewest allowed is 6"):
        read(honest, smallest=6)
    with pytest.raises(BadInput, match="3 bits cannot hold"):
        read(honest, bits=3)


def test_a_member_refuses_uploaders_that_are_few_repeated_or_unsigned():
    cohort, other = cohort_of(6), cohort_of(5)
    good = cohort.witnesses(range(5), 0)
    sets = {
        "has 4 uploaders, and needs 5": good[:4],
        "not distinct": [*good[:4], good[3]],
        "members of the roster": [*good[:4], good[4]._replace(seat=6)],
        "not signed": [*good[:4], good[4]._replace(seat=5)],
        "for this round": [*good[:4], other.witnesses([4], 0)[0]],
    }
    for reason, witnesses in sets.items():
        with pytest.raises(BadInput, match=reason):
            protocol.release(cohort.round, [cohort.members[0].opener], witnesses)


def test_one_uploaders_envelope_does_not_open_as_anothers():
    cohort = cohort_of(6)
    witnesses = cohort.witnesses(range(5), 0)
    witnesses[1] = witnesses[1]._replace(envelope=cohort.maskings[5].envelopes[0])
    released = protocol.release(cohort.round, [cohort.members[0].opener], witnesses)
    assert [len(each) for each in released] == [64, 0, 64, 64, 64]


def test_a_second_uploads_envelope_does_not_open_as_the_firsts():
    cohort = cohort_of(6)
    _, second = protocol.mask(cohort.round, cohort.members[1], cohort.plain[2], os.urandom)
    witnesses = cohort.witnesses(range(5), 0)
    witnesses[1] = witnesses[1]._replace(envelope=second.envelopes[0])
    assert protocol.release(cohort.round, [cohort.members[0].opener], witnesses)[1] == b""


def test_a_dropout_that_copies_a_members_key_shares_no_seed_with_it():
    *members, copier = cohort_of(5).members
    copied = PublicIdentity(copier.public.signing_key, members[0].public.exchange_key)
    lineage = Lineage.of(copier).succeeded(copier, copied).to_bytes()
    round_ = read([*map(seat, members), seat(copier)._replace(lineage=lineage)])
    for member in members[1:]:
        _, masking = protocol.mask(round_, member, np.zeros(9, int), os.urandom)
        assert masking.commitments[0] != masking.commitments[4]


def test_a_mask_longer_than_a_chunk_never_repeats():
    values = np.zeros(2 * ring._CHUNK + 3, np.uint16)
    ring.add_masks(values, [(bytes(32), 1)])
    assert (values[: ring._CHUNK] == values[ring._CHUNK : -3]).mean() < 0.001


@given(st.integers(0, 400), st.integers(4, 16), st.data())
def test_cohorts_fit_their_bits_and_leave_nobody_out_of_an_idle_fleet(fleet, smallest, data):
    free = data.draw(st.integers(0, fleet))
    sizes = terms.cohort_sizes(free, fleet, smallest)
    assert sum(sizes) <= free
    assert all(
        smallest <= size <= 31 and ring.reach(terms.bits(size, 10**6), size) for size in sizes
    )
    assert sum(terms.cohort_sizes(fleet, fleet, smallest)) == fleet * (fleet >= smallest)
