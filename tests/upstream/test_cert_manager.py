"""The cert-manager adapter on a real API server with cert-manager's real CRDs. The test plays the controller."""

import asyncio
import base64

import pytest
from cryptography.hazmat.primitives.serialization import Encoding

from citadel.errors import CitadelError
from citadel.kube.client import connect
from citadel.upstream.base import Rejected, Undecided
from citadel.upstream.cert_manager import CertManagerUpstream
from citadel.upstream.settings import IssuerRef
from tests.testbed.process import until
from tests.testbed.signing import make_order

APPROVED = ("Approved", "True", "Policy")


@pytest.fixture
async def replica(cluster, cert_manager, proxy):
    async with connect(cluster.kubeconfig(proxy=proxy)) as api:

        def make(issuer="Issuer/corporate", owner="state", patience=0):
            return CertManagerUpstream(IssuerRef.parse(issuer), api, cert_manager.namespace, owner, patience)

        yield make


async def place(upstream, order):
    with pytest.raises(Undecided, match=f"{order.name} is waiting for approval"):
        await upstream.sign(order)
    return order


async def test_another_replica_collects_a_request_that_was_approved_later(cert_manager, replica):
    order = await place(replica(), make_order())
    assert cert_manager.requests()[order.name]["spec"] == {
        "request": base64.b64encode(order.csr.public_bytes(Encoding.PEM)).decode(),
        "issuerRef": {"group": "cert-manager.io", "kind": "Issuer", "name": "corporate"},
        "duration": "2592000s",
        "isCA": True,
        "usages": ["cert sign", "crl sign"],
    }
    cert_manager.conclude(order.name, APPROVED, ("Ready", "False", "Pending"))
    with pytest.raises(Undecided, match=r"waiting for its issuer \(the issuer says Pending\)"):
        await replica().sign(order)
    answer = (cert_manager.sign(order.name), cert_manager.root.certificate)
    assert [await replica().sign(order) for _ in range(2)] == [answer, answer]


async def test_one_call_gets_a_prompt_answer_from_an_external_issuer_that_names_no_ca(cert_manager, replica):
    call = asyncio.create_task(replica("CloudIssuer.ca.example/corporate", patience=30).sign(make_order()))
    ((name, request),) = (await until(cert_manager.requests)).items()
    assert request["spec"]["issuerRef"] == {"group": "ca.example", "kind": "CloudIssuer", "name": "corporate"}
    certificate = cert_manager.sign(name, with_root=False)
    assert await call == (certificate,)


async def test_replicas_that_race_make_one_request(cert_manager, replica):
    order = make_order()
    await asyncio.gather(*(place(replica(), order) for _ in range(4)))
    assert list(cert_manager.requests()) == [order.name]


@pytest.mark.parametrize(
    ("conditions", "words"),
    [
        ([("Denied", "True", "Policy")], r"was denied \(the issuer says Policy\)"),
        ([APPROVED, ("InvalidRequest", "True", "BadConfig")], r"is invalid \(the issuer says BadConfig\)"),
        ([APPROVED, ("Ready", "False", "Failed")], r"failed \(the issuer says Failed\)"),
        ([APPROVED, ("Ready", "True", "Issued")], "does not hold well-formed PEM"),
    ],
)
async def test_each_final_outcome_rejects_the_order(cert_manager, replica, conditions, words):
    order = await place(replica(), make_order())
    cert_manager.conclude(order.name, *conditions, certificate=base64.b64encode(b"not PEM").decode())
    with pytest.raises(Rejected, match=words):
        await replica().sign(order)


async def test_a_request_of_the_same_name_for_another_key_or_issuer_is_not_taken(cert_manager, replica):
    order = await place(replica(), make_order())
    cert_manager.sign(order.name)
    for upstream, asked in ((replica(), make_order(order.name)), (replica("ClusterIssuer/corporate"), order)):
        with pytest.raises(Rejected, match="for another key or issuer"):
            await upstream.sign(asked)


async def test_a_new_order_deletes_the_earlier_requests_of_this_ca_alone(cluster, cert_manager, replica):
    await place(replica(), make_order("first"))
    await place(replica(owner="another state"), make_order("theirs"))
    stranger = cert_manager.requests()["first"] | {"metadata": {"name": "unlabelled"}}
    cluster.request("POST", cert_manager.path, stranger)
    await place(replica(), make_order("second"))
    assert set(cert_manager.requests()) == {"second", "theirs", "unlabelled"}


async def test_a_request_that_cannot_be_deleted_holds_nothing_up_and_goes_later(cert_manager, replica, proxy):
    await place(replica(), make_order("first"))
    proxy.fail(500, method="DELETE", times=1)
    await place(replica(), make_order("second"))
    assert set(cert_manager.requests()) == {"first", "second"}
    await place(replica(), make_order("third"))
    assert set(cert_manager.requests()) == {"third"}


async def test_a_check_reads_the_issuer_and_makes_no_request(cert_manager, replica):
    with pytest.raises(CitadelError, match="there is no Issuer/corporate"):
        await replica().check()
    cert_manager.create("Issuer", "corporate", ready="False")
    with pytest.raises(CitadelError, match=r"is not ready \(as the test says\)"):
        await replica().check()
    cert_manager.create("Issuer", "corporate")
    assert "Issuer/corporate is ready" in await replica().check()
    assert cert_manager.requests() == {}


async def test_a_check_names_the_permissions_that_are_lacking(cluster, cert_manager, namespace):
    rule = {"apiGroups": ["cert-manager.io"], "resources": ["certificaterequests"], "verbs": ["get", "list"]}
    cluster.grant(namespace, "reader", [rule], within=namespace)
    async with connect(cluster.kubeconfig(account=(namespace, "reader"))) as api:
        with pytest.raises(CitadelError, match="may not create, delete CertificateRequests"):
            await CertManagerUpstream(IssuerRef("Issuer", "corporate"), api, namespace, "state", 0).check()


async def test_a_cluster_without_cert_manager_is_named(second_cluster):
    async with connect(second_cluster.kubeconfig()) as api:
        upstream = CertManagerUpstream(IssuerRef("Issuer", "corporate"), api, "default", "state", 0)
        for call in (upstream.check, lambda: upstream.sign(make_order())):
            with pytest.raises(CitadelError, match="install cert-manager"):
                await call()
