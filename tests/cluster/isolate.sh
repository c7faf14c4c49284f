#!/bin/bash
# The first process in the sandbox's namespaces, where keeper.sh starts it. It makes private all that a node writes to.
# When standard input ends so does this process, and the kernel then ends every other one and drops the mounts.
set -euo pipefail
[[ $$ == 1 ]] || { echo "$0 would change this machine: only keeper.sh may start it" >&2; exit 1; }
scratch=$1 downloads=$2 logs=$3

# Until it is mounted again, /proc shows the number by which this process is known outside.
read -r outer_pid _ < /proc/self/stat
mount -t proc proc /proc
hostname node

overlay() {
    mkdir -p "$scratch/overlay$1"/{upper,work}
    mount -t overlay overlay -o "lowerdir=$2,upperdir=$scratch/overlay$1/upper,workdir=$scratch/overlay$1/work" "$1"
}
overlay /usr "$downloads/debian/usr:/usr"
overlay /etc /etc
mkdir -p "$scratch"/{var-lib,tmp}
mount --bind "$scratch/var-lib" /var/lib
mount --bind "$scratch/tmp" /var/tmp
mount --bind "$logs" /var/log
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
rm -rf /etc/{resolv.conf,cni,containerd,containers}
touch /etc/resolv.conf
for name in ip{,6}tables{,-save,-restore}; do ln -sf xtables-nft-multi "/usr/sbin/$name"; done

# In a cgroup namespace, these show only the sandbox's own subtree.
mount -t sysfs -o ro sysfs /sys
mount -t tmpfs tmpfs /sys/fs/cgroup
while IFS=: read -r _ controllers _; do
    [[ $controllers ]] || continue
    mkdir "/sys/fs/cgroup/${controllers#name=}"
    mount -t cgroup -o "${controllers/#name=/none,name=}" cgroup "/sys/fs/cgroup/${controllers#name=}"
done < /proc/self/cgroup

# These settings belong to the whole machine, and a kubelet would change them. It is shown files that hold its values.
for folder in vm kernel fs; do mount --bind -o ro "/proc/sys/$folder" "/proc/sys/$folder"; done
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp --tmpdir=/run)
    echo "${setting#*=}" > "$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done
# unshare has cut these mounts off from the machine's. Pods need to share them with the node.
mount --make-rshared /

# There is no default route, and no interface that leads out.
ip link set lo up
ip link add node0 up type bridge
ip address add 10.200.0.1/24 dev node0
ip route add 10.96.0.0/24 dev node0
echo 1 > /proc/sys/net/ipv4/ip_forward

echo "$outer_pid"
exec tini-static -- cat
