"""Work that goes on beside a test."""

import threading


class Repeating:
    """Calls `step` again and again in a thread, for the length of a `with` block."""

    def __init__(self, step, interval):
        self._step, self._interval = step, interval
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._stop.set()
        self._thread.join()

    def _run(self):
        while not self._stop.wait(self._interval):
            self._step()
