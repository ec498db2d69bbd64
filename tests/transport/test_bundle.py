import random

import pytest

from transport import bundle
from transport.errors import TransportError
from transport.identity import Identity, PublicIdentity

AGENT, HUB, OTHER = (Identity.generate(random.Random(seed).randbytes) for seed in range(3))


def test_identities_survive_storage_and_keep_secrets_out_of_logs():
    assert Identity.from_bytes(AGENT.to_bytes()).public == AGENT.public
    assert PublicIdentity.from_bytes(AGENT.public.to_bytes()) == AGENT.public
    assert AGENT.public.fingerprint.replace("-", "").startswith(AGENT.public.node_id.hex())
    assert AGENT.public.node_id != HUB.public.node_id
    assert repr(AGENT) == "Identity()"


@pytest.mark.parametrize(
    "data",
    [b"", AGENT.to_bytes(), AGENT.public.to_bytes()[:-1], AGENT.public.to_bytes()[:33] + bytes(32)],
)
def test_what_is_not_a_usable_public_identity_is_refused(data):
    with pytest.raises(TransportError):
        PublicIdentity.from_bytes(data)


def test_a_signature_holds_only_for_its_signer_purpose_and_message():
    signature = AGENT.sign(b"grant", b"text")
    AGENT.public.verify(b"grant", b"text", signature)
    for signer, context, message, given in [
        (HUB, b"grant", b"text", signature),
        (AGENT, b"gran", b"ttext", signature),
        (AGENT, b"grant", b"texts", signature),
        (AGENT, b"grant", b"text", signature[:-1]),
    ]:
        with pytest.raises(TransportError, match="signature"):
            signer.public.verify(context, message, given)


@pytest.mark.parametrize("body", [b"", b"secret weights" * 1000])
def test_a_bundle_opens_for_its_recipient_and_shows_only_its_addressing(body):
    data = bundle.seal(AGENT, HUB.public, "update", body)
    assert bundle.unseal(HUB.opener, AGENT.public, data) == ("update", body)
    assert len(data) == len(body) + bundle.overhead("update")
    header = data[: bundle.HEADER_BYTES]
    assert bundle.addressing(header) == (AGENT.public.node_id, HUB.public.node_id)
    assert b"update" not in data
    assert b"secret" not in data


def test_any_change_or_cut_is_refused():
    data = bundle.seal(AGENT, HUB.public, "update", b"body")
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 0x80]) + data[at + 1 :]):
            with pytest.raises(TransportError):
                bundle.unseal(HUB.opener, AGENT.public, damaged)


def test_the_wrong_recipient_or_sender_is_named():
    data = bundle.seal(AGENT, HUB.public, "update", b"")
    with pytest.raises(TransportError, match="for another node"):
        bundle.unseal(OTHER.opener, AGENT.public, data)
    with pytest.raises(TransportError, match=f"from node {AGENT.public.node_id.hex()}"):
        bundle.unseal(HUB.opener, OTHER.public, data)


def test_a_bundle_signed_with_another_key_than_its_senders_is_refused():
    impostor = Identity(OTHER.signing_seed, OTHER.exchange_seed)
    vars(impostor)["public"] = AGENT.public
    with pytest.raises(TransportError, match="signature"):
        bundle.unseal(HUB.opener, AGENT.public, bundle.seal(impostor, HUB.public, "update", b""))


@pytest.mark.parametrize(("start", "cause"), [(b"\x02\x01", "version 2"), (b"\x01\x07", "suite 7")])
def test_a_newer_format_asks_for_an_upgrade(start, cause):
    data = start + bundle.seal(AGENT, HUB.public, "update", b"")[2:]
    with pytest.raises(TransportError, match=f"{cause}.*upgrade"):
        bundle.unseal(HUB.opener, AGENT.public, data)


def test_limits_on_kind_and_size(monkeypatch):
    with pytest.raises(TransportError, match="kind"):
        bundle.seal(AGENT, HUB.public, "", b"")
    monkeypatch.setattr(bundle, "MAX_BUNDLE_BYTES", 1000)
    with pytest.raises(TransportError, match="limit"):
        bundle.seal(AGENT, HUB.public, "model", bytes(1000))
