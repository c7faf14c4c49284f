#!/bin/bash
# Usage: fetch.sh CONDA FOLDER
# Downloads what the cluster is made of, from the package sources that this machine is set up for.
# Debian's packages are only unpacked, so nothing is installed and no service starts.
set -euo pipefail
conda=$1
rm -rf "$2" && mkdir -p "$2"/{packages,wheels} && cd "$2"

create() { "$conda" create --quiet --yes --override-channels --channel conda-forge "$@"; }
create --prefix "$PWD/conda" coredns=1.8.4 buildah=1.43
create --prefix "$PWD/python" python=3.13 pip

(cd packages && apt-get download -qq -o APT::Sandbox::User=root \
    containerd runc containernetworking-plugins netavark debootstrap busybox-static tini iptables conntrack \
    libip4tc2 libip6tc2 libxtables12 libnetfilter-conntrack3 libnfnetlink0 libnftnl11 libmnl0)
for package in packages/*.deb; do dpkg-deb --extract "$package" debian; done
rm -r packages

# A stand-in for the Dockerfile's default base, which would need a registry: Debian, with Python in /usr/local.
# Istio's CNI agent needs the two network packages. debootstrap's mounts end with its namespaces.
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Codename: bookworm' 'Identifier: Packages' | sed -n 1p)
DEBOOTSTRAP_DIR=$PWD/debian/usr/share/debootstrap unshare --mount --pid --fork --kill-child --mount-proc \
    debian/usr/sbin/debootstrap --variant=minbase --include=ca-certificates,iptables,iproute2 bookworm base "$mirror" \
    > debootstrap.log || { tail debootstrap.log; exit 1; }
rm -rf base/var/cache/apt base/var/lib/apt/lists base/usr/share/{doc,locale,man} base/dev/*
cp --archive python/{bin,lib} base/usr/local/
# The Dockerfile would copy the whole library a second time through this link.
rm -f base/usr/local/lib/python3.1
touch done
