"""An emergency may well come while the API server sheds load."""

import asyncio

from citadel.durations import utc_now
from citadel.kube.client import connect
from citadel.store.secret import SecretStore
from citadel.trust.state import SharedSettings
from tests.testbed.builders import new_state
from tests.testbed.process import citadel


def test_a_command_waits_as_told_to_read_and_write_the_state(cluster, namespace, proxy):
    async def store_a_state():
        async with connect(cluster.kubeconfig()) as api:
            await SecretStore(api, namespace, "state").write(new_state(SharedSettings(), utc_now()), None)

    asyncio.run(store_a_state())
    faults = [proxy.fail(429, method=method, path="secrets", times=1, retry_after=1) for method in ("GET", "PATCH")]
    where = ("--state", f"secret://{namespace}/state", "--kubeconfig", cluster.kubeconfig(proxy=proxy))
    citadel("deny", "add", "spiffe://cluster.local/ns/shop/sa/cart", "--reason", "stolen", "--yes", *where)
    assert [fault.hits for fault in faults] == [1, 1]
    assert b"shop/sa/cart" in cluster.secret(namespace, "state")["state.json"]
