import json
import re
from contextlib import suppress
from datetime import timedelta
from ipaddress import ip_network

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st

from citadel.auth.settings import AuthSettings, JwtRule
from citadel.cli.declared import with_flags
from citadel.errors import CitadelError
from tests.testbed.gate import JSON
from tests.testbed.process import REPOSITORY

LISTS = ["trust_domain_aliases", "token_audiences", "cluster_aliases", "trusted_node_accounts", "trusted_gateway_cidr"]


APP = typer.Typer()
PARSED = []


@APP.command()
@with_flags
def keep(auth: AuthSettings):
    PARSED.append(auth)


COMMAND = typer.main.get_command(APP)


def settings(**options):
    COMMAND.main([f"--{name.replace('_', '-')}={text}" for name, text in options.items()], standalone_mode=False)
    return PARSED.pop()


def test_the_flags_defaults_are_the_settings_defaults():
    assert settings() == AuthSettings()
    assert (settings().fresh_for, settings().watch_period) == (timedelta(minutes=3), timedelta(seconds=30))


def test_istios_syntax_is_read():
    parsed = settings(
        token_audiences="istio-ca, api",
        cluster_aliases="a=east,b=west",
        trusted_node_accounts="istio-system/ztunnel,kube-system/ztunnel,",
        trusted_gateway_cidr="10.0.0.7/24,fd00::/8",
        jwt_rule='{"issuer": "me", "jwks_uri": "https://id.example/keys", "audiences": ["a", "b"]}',
    )
    assert parsed.audiences == ("istio-ca", "api")
    assert parsed.cluster_aliases == {"a": "east", "b": "west"}
    assert parsed.trusted_node_accounts == ("istio-system/ztunnel", "kube-system/ztunnel")
    assert parsed.trusted_gateways == (ip_network("10.0.0.0/24"), ip_network("fd00::/8"))
    assert parsed.jwt_rule == JwtRule("me", ("a", "b"), "https://id.example/keys")


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("trusted_node_accounts", "ztunnel", "CA_TRUSTED_NODE_ACCOUNTS: 'ztunnel' is not an account"),
        ("token_audiences", " ,", "TOKEN_AUDIENCES: the list is empty"),
        ("cluster_aliases", "east", "write ALIAS=CLUSTER"),
        ("cluster_aliases", "a=east,a=west", "stands for two clusters"),
        ("trust_domain_aliases", "Old.Example", "is not a trust domain"),
        ("trusted_gateway_cidr", "10.0.0.1", "is not a CIDR"),
        ("trusted_gateway_cidr", "0.0.0.0/0", "would let anyone claim any identity"),
        ("jwt_rule", "issuer: me", "JWT_RULE: it is not a rule"),
        ("jwt_rule", '{"issuer": "https://id.example", "audiences": []}', "JWT_RULE: it is not a rule"),
        ("jwt_rule", '{"issuer": "http://id.example", "audiences": ["a"]}', "give an https:// address"),
        ("max_staleness", "4s", "give 5s or more"),
    ],
)
def test_a_bad_setting_is_named_with_its_fix(option, value, message):
    with pytest.raises(CitadelError, match=message):
        settings(**{option: value})


@given(st.sampled_from([*LISTS, "jwt_rule"]), st.text() | st.text("ab/=,.:01 ["))
def test_any_text_gives_settings_or_one_message(option, text):
    with suppress(CitadelError):
        assert settings(**{option: text}).audiences


@given(JSON | st.just("https://["), JSON, JSON)
def test_any_rule_that_is_taken_fetches_keys_safely(jwks_uri, issuer, audiences):
    for rule in ({"jwks_uri": jwks_uri}, {"issuer": issuer}, {"audiences": audiences}):
        with suppress(CitadelError):
            taken = settings(jwt_rule=json.dumps({"issuer": "https://id.example", "audiences": ["a"]} | rule)).jwt_rule
            assert (taken.jwks_uri or taken.issuer).startswith("https://")


def test_the_manual_lists_exactly_the_reason_codes_that_authentication_gives():
    files = [*REPOSITORY.glob("citadel/auth/*.py"), *REPOSITORY.glob("citadel/kube/*.py")]
    source = "".join(file.read_text() for file in files)
    given_codes = set(re.findall(r'(?:Unauthenticated|Unavailable|Overloaded)\(\s*"(\w+)"', source))
    table = (REPOSITORY / "docs/reference/authentication.md").read_text().partition("## Reason codes")[2]
    assert set(re.findall(r"^\| `(\w+)`", table, re.MULTILINE)) == given_codes | {
        "join_token_unspent"
    }  # Issuance gives this one.
