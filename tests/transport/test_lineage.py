import pytest

from transport import rotation
from transport.errors import TransportError
from transport.identity import Identity
from transport.lineage import SUCCESSION_BYTES, Lineage


def generations(count):
    made = [Identity.generate()]
    for _ in range(count):
        made.append(rotation.rotated(made[-1]))
    return made


def test_a_chain_leads_from_the_first_keys_to_the_newest_under_one_id():
    made = generations(4)
    first = made[0].public
    for identity in made:
        assert Lineage.from_bytes(Lineage.of(identity).to_bytes()).current == identity.public
        assert identity.public.node_id == first.node_id
    assert len({each.public.signing_key for each in made}) == len(made)
    assert len({each.public.exchange_key for each in made}) == len(made)


def test_no_altered_cut_reordered_or_borrowed_chain_is_followed():
    first, *_, last = generations(2)
    chain = Lineage.of(last).chain
    one, two = chain[:SUCCESSION_BYTES], chain[SUCCESSION_BYTES:]
    bad = [chain[:at] + bytes([chain[at] ^ 1]) + chain[at + 1 :] for at in range(len(chain))]
    bad += [chain[:-1], two, two + one, one + one, Lineage.of(generations(1)[1]).chain]
    for each in bad:
        with pytest.raises(TransportError):
            Lineage.from_bytes(first.public.to_bytes() + each)


def test_a_retired_key_cannot_name_a_second_successor():
    first, second = generations(1)
    rival = Lineage.of(rotation.rotated(first))
    with pytest.raises(TransportError, match="not signed by"):
        Lineage.of(second).followed(rival.chain)


def test_the_key_file_holds_no_retired_signing_key_and_loses_erased_ones():
    made = generations(3)
    stored = made[-1].to_bytes()
    assert Identity.from_bytes(stored) == made[-1]
    assert [each.signing_seed in stored for each in made] == [False, False, False, True]
    kept = rotation.erased_before(made[-1], 2)
    assert [each.exchange_seed in kept.to_bytes() for each in made] == [False, False, True, True]
    assert rotation.openers(kept) == {3: made[3].opener, 2: made[2].opener}
    with pytest.raises(TransportError, match="damaged"):
        Identity.from_bytes(stored[:40] + stored[41:])
