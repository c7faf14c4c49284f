#!/bin/bash
# Usage: keeper.sh SCRATCH DOWNLOADS LOGS
# Keeps the sandbox until standard input ends, and then removes its cgroups and its scratch folder.
# The input ends however its writer does, so even a test run that is killed leaves nothing behind.
set -euo pipefail
here=$(dirname "$0") scratch=$1 cgroups=()

clean_up() {
    trap '' INT TERM HUP
    for cgroup in "${cgroups[@]}"; do
        # A cgroup is busy until its last process has gone.
        for _ in {1..300}; do find "$cgroup" -depth -type d -delete && break; sleep 0.1; done
    done
    rm -rf --one-file-system "$scratch"
}
trap clean_up EXIT
trap 'exit 1' INT TERM HUP

# Children of this process's own cgroups, so that whatever limits it also limits the cluster.
while IFS=: read -r _ controllers path; do
    parent=/sys/fs/cgroup/${controllers#name=}$path
    [[ $controllers && -d $parent ]] || continue
    cgroup=$parent/$(basename "$scratch")
    mkdir "$cgroup"
    cgroups+=("$cgroup")
    if [[ $controllers == cpuset ]]; then
        for file in cpuset.cpus cpuset.mems; do cat "$parent/$file" > "$cgroup/$file"; done
    fi
done < /proc/self/cgroup
printf '%s\n' "${cgroups[@]}" > "$scratch/cgroups"

"$here/join.sh" "$scratch" unshare --net --mount --pid --uts --ipc --cgroup --fork --kill-child "$here/isolate.sh" "$@"
