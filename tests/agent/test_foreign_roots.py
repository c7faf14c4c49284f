"""What an agent says about roots that --spiffe-validator would let vouch for its trust domain."""

from cryptography import x509

from tests.agent.clients import renew
from tests.agent.scripted_ca import Root
from tests.testbed.authorities import make_ca
from tests.testbed.builders import LeafSigner


def root_named(subject):
    outside, root = make_ca(x509.Name.from_rfc4514_string(subject)), Root()
    root.key, root.certificate = outside.key, outside.certificate
    root.signer = LeafSigner(root.certificate, root.key)
    return root


async def test_the_spiffe_validator_is_warned_of_at_start_and_each_foreign_root_once(ca, start, logs):
    agent = await start(spiffe_validator=True)
    assert (len(logs("roots_not_kept_apart")), logs("foreign_roots")) == (1, [])
    ca.bundle.append(root_named("CN=Partner root,O=partner.example"))
    await renew(agent)
    await renew(agent)
    ((name,),) = [line["roots"] for line in logs("foreign_roots")]
    assert "Partner root" in name


async def test_an_agent_without_the_validator_does_not_warn(ca, start, logs):
    ca.bundle.append(root_named("CN=Partner root,O=partner.example"))
    await start()
    assert logs("roots_not_kept_apart") == logs("foreign_roots") == []


async def test_rotations_between_self_signed_and_corporate_roots_raise_no_alarm(ca, start, logs):
    own, old = ca.root, root_named("CN=Root 1,O=Corporation")
    ca.root, ca.bundle = old, [old]
    agent = await start(spiffe_validator=True)
    for new in (root_named("CN=Root 2,O=Corporation"), own, Root()):
        for ca.root, ca.bundle in ((old, [old, new]), (new, [old, new]), (new, [new])):
            await renew(agent)
        old = new
    assert (agent.renewer.failures, logs("foreign_roots")) == (0, [])
