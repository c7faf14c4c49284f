#!/bin/bash
# Usage: join.sh SCRATCH COMMAND...
# Runs a command in the sandbox's cgroups.
set -euo pipefail
while read -r cgroup; do echo $$ > "$cgroup/cgroup.procs"; done < "$1/cgroups"
exec "${@:2}"
