"""Starts the programs of a one-node Kubernetes cluster in a sandbox."""

import json
import resource
import secrets

from tests.cluster import images
from tests.testbed.process import wait_for

# isolate.sh gives the node this address, and a route to the Services.
ADDRESS = "10.200.0.1"
SERVICES = "10.96.0.0/24"
PODS = "10.244.0.0/24"
CNI_PROGRAMS = "/usr/lib/cni"
_KUBECONFIG = "--kubeconfig=kubeconfig"

_CONTAINERD = f"""
version = 2
# This plugin would make a folder in /opt.
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{images.BUSYBOX}"
restrict_oom_score_adj = true
disable_apparmor = true
cni.bin_dir = "{CNI_PROGRAMS}"
"""
_POD_NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [
        {
            "type": "bridge",
            "isDefaultGateway": True,
            "hairpinMode": True,
            "ipam": {"type": "host-local", "subnet": PODS},
        }
    ],
}
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "cgroupDriver": "cgroupfs",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "clusterDNS": [ADDRESS],
    "clusterDomain": "cluster.local",
    "resolvConf": "",
    # Mounted ConfigMaps and Secrets follow within seconds, so that a rotation's margin can be short.
    "syncFrequency": "3s",
    # The rest keep the kubelet from changing the machine, asking more of it than it gives, or minding its disk.
    "protectKernelDefaults": True,
    "oomScoreAdj": 0,
    "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
    "failSwapOn": False,
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "100Mi"},
}
_COREFILE = f"""
cluster.local {{
    bind {ADDRESS}
    kubernetes {{
        kubeconfig kubeconfig test
    }}
}}
"""


def start_node(sandbox):
    """Returns when pods can run."""
    _write_credentials(sandbox)
    sandbox.run("install", "-D", "/dev/stdin", "/etc/cni/net.d/10-pods.conflist", stdin=json.dumps(_POD_NETWORK))
    sandbox.start("containerd", "--config", sandbox.write("containerd.toml", _CONTAINERD))
    _start_control_plane(sandbox)
    images.build_busybox(sandbox)
    sandbox.start(
        "kubelet", _KUBECONFIG, f"--node-ip={ADDRESS}", "--config", sandbox.write("kubelet.json", json.dumps(_KUBELET))
    )
    sandbox.start(
        "kube-proxy",
        _KUBECONFIG,
        f"--cluster-cidr={PODS}",
        "--oom-score-adj=0",
        # With these, it leaves the machine's connection tracking as it is.
        "--conntrack-max-per-core=0",
        "--conntrack-tcp-timeout-established=0",
        "--conntrack-tcp-timeout-close-wait=0",
    )
    sandbox.start("coredns", "-conf", sandbox.write("Corefile", _COREFILE))
    _wait_until(sandbox, "kubelet", "wait", "--for=condition=Ready", "node/node")
    _wait_until(sandbox, "kube-controller-manager", "get", "serviceaccount/default")


def _write_credentials(sandbox):
    """Makes the API server's keys, and one administrator's token that every component uses."""
    new = ("openssl", "req", "-x509", "-newkey", "rsa:2048", "-noenc", "-config", "/dev/null")
    ca = ("-addext", "basicConstraints=critical,CA:TRUE", "-addext", "keyUsage=critical,keyCertSign")
    names = ("-addext", f"subjectAltName=IP:{ADDRESS},IP:10.96.0.1,DNS:kubernetes.default.svc")
    signed = ("-CA", "ca.crt", "-CAkey", "ca.key")
    sandbox.run(*new, *ca, "-subj", "/CN=cluster", "-keyout", "ca.key", "-out", "ca.crt")
    sandbox.run(*new, *names, *signed, "-subj", "/CN=apiserver", "-keyout", "tls.key", "-out", "tls.crt")
    sandbox.run("openssl", "genrsa", "-out", "accounts.key", "2048")
    token = secrets.token_hex(16)
    sandbox.write("tokens.csv", f"{token},admin,admin,system:masters\n")
    server = {"server": f"https://{ADDRESS}:6443", "certificate-authority": str(sandbox.scratch / "ca.crt")}
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "current-context": "test",
    }
    sandbox.write("kubeconfig", json.dumps(kubeconfig)).chmod(0o600)


def _start_control_plane(sandbox):
    sandbox.start("etcd", "--data-dir=etcd", "--unsafe-no-fsync")
    sandbox.start(
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        f"--bind-address={ADDRESS}",
        f"--advertise-address={ADDRESS}",
        f"--service-cluster-ip-range={SERVICES}",
        "--allow-privileged",
        "--kubelet-preferred-address-types=InternalIP",
        "--tls-cert-file=tls.crt",
        "--tls-private-key-file=tls.key",
        "--token-auth-file=tokens.csv",
        "--authorization-mode=RBAC",
        "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key",
        "--service-account-issuer=https://kubernetes.default.svc.cluster.local",
    )
    _wait_until(sandbox, "kube-apiserver", "get", "--raw=/readyz")
    alone = (_KUBECONFIG, "--leader-elect=false", "--secure-port=0")
    keys = ("--root-ca-file=ca.crt", "--service-account-private-key-file=accounts.key")
    sandbox.start("kube-controller-manager", *alone, *keys)
    sandbox.start("kube-scheduler", *alone)


def _wait_until(sandbox, program, *kubectl):
    """Waits for a kubectl command to succeed, and shows the program's log if it never does."""
    try:
        wait_for(lambda: sandbox.attempt("kubectl", *kubectl).returncode == 0, program, timeout=120, interval=0.5)
    except TimeoutError as error:
        raise TimeoutError(f"{error}:\n{(sandbox.logs / f'{program}.log').read_text()[-4000:]}") from None
