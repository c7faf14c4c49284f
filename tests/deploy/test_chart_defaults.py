"""The chart repeats some of the server's defaults, and must not drift from them."""

import pytest

from citadel.durations import parse_duration
from tests.testbed.chart import only, render
from tests.testbed.commands import options_of

OPTIONS = {option.envvar: option for option in options_of("serve")}
# A pod needs these, whatever the server would do by itself.
FOR_A_POD = {"CITADEL_IN_CLUSTER", "CITADEL_LISTEN", "CITADEL_MONITORING", "CITADEL_PUBLISH"}
# The least that turns on each feature whose variables are otherwise left out.
FEATURES = {
    "upstream": {"vault": {"address": "https://vault.example", "role": "citadel"}},
    "jwt": {"issuer": "https://mesh.example"},
    "bundleEndpoint": {"enabled": True},
    "ledger": {"urlSecret": "ledger"},
}


def meaning(option, value):
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return parse_duration(text) if option.metavar == "DURATION" else text


@pytest.mark.parametrize("values", [{}, FEATURES])
def test_the_charts_defaults_are_the_declared_ones(values):
    (container,) = only(render(values=values), "Deployment")["spec"]["template"]["spec"]["containers"]
    rendered = {each["name"]: each.get("value") for each in container["env"]}
    defaults = {name: OPTIONS[name].default for name in rendered if not OPTIONS[name].required}
    differing = {
        name
        for name, default in defaults.items()
        if default not in (None, "") and meaning(OPTIONS[name], default) != meaning(OPTIONS[name], rendered[name])
    }
    assert differing == FOR_A_POD
