"""Namespaces, cgroups and a scratch folder for one cluster, and the way to run programs in them."""

import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.cluster.machine import DOWNLOADS, REPOSITORY

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Sandbox:
    """A sandbox that is running. `pid` is that of its first process, and the scratch folder has one path everywhere."""

    pid: int
    scratch: Path
    logs: Path

    def run(self, *command, stdin="", cwd=None, env=None, timeout=300):
        """Returns what a command prints, and fails with its output unless it succeeds."""
        result = self.attempt(*command, stdin=stdin, cwd=cwd, env=env, timeout=timeout)
        said = f"{result.stdout[-4000:]}{result.stderr[-4000:]}"
        assert result.returncode == 0, f"{' '.join(map(str, command))} exited with {result.returncode}:\n{said}"
        return result.stdout

    def attempt(self, *command, stdin="", cwd=None, env=None, timeout=300):
        """Runs a command to its end, with none of the caller's variables."""
        enter = [HERE / "join.sh", self.scratch, "nsenter", f"--target={self.pid}", "--all"]
        # Killing nsenter would leave the command running, so the time limit is kept inside.
        inside = ["env", f"--chdir={cwd or self.scratch}", "timeout", "--verbose", "--kill-after=5", timeout, *command]
        arguments = [str(part) for part in (*enter, *inside)]
        return subprocess.run(arguments, input=stdin, capture_output=True, text=True, env=self._env() | (env or {}))

    def start(self, name, *arguments):
        """Starts a program that runs until the sandbox ends."""
        self.run("bash", "-c", 'setsid --fork "$0" "$@" < /dev/null &> "/var/log/$0.log"', name, *arguments)

    def write(self, name, text):
        """Writes a file in the scratch folder, and returns its path."""
        path = self.scratch / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def _env(self):
        programs = (HERE / "bin", REPOSITORY / ".tools/bin", DOWNLOADS / "conda/bin", "/usr/sbin", "/usr/bin")
        return {
            "PATH": ":".join(map(str, programs)),
            "HOME": str(self.scratch),
            "TMPDIR": "/var/tmp",
            "KUBECONFIG": str(self.scratch / "kubeconfig"),
            "DOWNLOADS": str(DOWNLOADS),
        }


@contextmanager
def open_sandbox(logs):
    """Yields a new sandbox. Only `logs`, which is its /var/log, outlasts it."""
    scratch = Path(tempfile.mkdtemp(prefix="citadel-cluster-"))
    command, log = [HERE / "keeper.sh", scratch, DOWNLOADS, logs], logs / "keeper.log"
    # In a session of its own, the keeper gets no Ctrl-C, and cleans up when this process closes its input or dies.
    with (
        log.open("w") as errors,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, start_new_session=True
        ) as keeper,
    ):
        try:
            pid = keeper.stdout.readline()
            assert pid, f"this machine cannot hold the sandbox:\n{log.read_text()}"
            yield Sandbox(int(pid), scratch, logs)
        finally:
            keeper.stdin.close()
            keeper.wait()
