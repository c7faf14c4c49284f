"""Makes images and a chart folder from the programs and charts of Istio that the CITADEL_TEST_* variables name."""

import os
import shutil
from pathlib import Path

import pytest
import yaml

from tests.cluster import images

CHARTS = "CITADEL_TEST_ISTIO_CHARTS"
# For each image, where each variable's program goes. The first is the entry point.
_IMAGES = {
    "istiod": {"CITADEL_TEST_ISTIOD": "/usr/local/bin/pilot-discovery"},
    "pilot-agent": {"CITADEL_TEST_PILOT_AGENT": "/usr/local/bin/pilot-agent"},
    "ztunnel": {"CITADEL_TEST_ZTUNNEL": "/usr/local/bin/ztunnel"},
    "install-cni": {
        "CITADEL_TEST_INSTALL_CNI": "/usr/local/bin/install-cni",
        "CITADEL_TEST_ISTIO_CNI": "/opt/cni/bin/istio-cni",
    },
}
# Each chart's name in Istio's repository of charts, and its folder in Istio's source.
_CHART_FOLDERS = {"base": "base", "istiod": "istio-control/istio-discovery", "cni": "istio-cni", "ztunnel": "ztunnel"}
_VARIABLES = [*(variable for programs in _IMAGES.values() for variable in programs), CHARTS]


def require():
    """Skips if Istio is not asked for, and fails if only part of it is there."""
    given = {variable: os.environ.get(variable) for variable in _VARIABLES}
    if not given[CHARTS]:
        pytest.skip(f"set {', '.join(_VARIABLES)}: see docs/reference/compatibility.md")
    if wrong := [variable for variable, path in given.items() if not path or not Path(path).exists()]:
        pytest.fail(f"these are unset, or name nothing that exists: {', '.join(wrong)}", pytrace=False)


def build_images(sandbox):
    for name, programs in _IMAGES.items():
        files = {Path(os.environ[variable]): path for variable, path in programs.items()}
        lines = [
            f"FROM {images.BASE}",
            *(f'COPY ["{file.name}", "{path}"]' for file, path in files.items()),
            # Istio's programs would otherwise look for a cloud's metadata service.
            "ENV CLOUD_PLATFORM=none",
            # The charts name a user where they need root, and otherwise refuse it.
            "USER 1337:1337",
            f'ENTRYPOINT ["{next(iter(files.values()))}"]',
        ]
        images.build(sandbox, f"localhost/{name}:test", "\n".join(lines), files)


def provide_charts(reader):
    """Puts the charts where Helm finds them as `istio/NAME`."""
    defaults = yaml.safe_load((Path(__file__).parent / "manifests/istio-defaults.yaml").read_text())
    for name, folder in _CHART_FOLDERS.items():
        chart = shutil.copytree(Path(os.environ[CHARTS], folder), reader.folder / "istio" / name, dirs_exist_ok=True)
        _amend(chart / "values.yaml", {"_internal_defaults_do_not_set": defaults.get(name, {})})
    reader.variables["ISTIO_VERSION"] = yaml.safe_load((chart / "Chart.yaml").read_text())["version"]
    # Only while it asks Citadel: istiod backdates so far that ztunnel would renew a short certificate in a loop.
    _amend(reader.folder / "charts/istio-values/ztunnel.yaml", {"env": {"SECRET_TTL": "30s"}})


def _amend(file, changes):
    file.write_text(yaml.safe_dump(_merged(yaml.safe_load(file.read_text()), changes)))


def _merged(values, changes):
    if not (isinstance(values, dict) and isinstance(changes, dict)):
        return changes
    return values | {key: _merged(values.get(key), change) for key, change in changes.items()}
