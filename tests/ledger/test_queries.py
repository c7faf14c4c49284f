import pytest

from citadel.durations import utc_now
from citadel.ledger.entry import time_of
from citadel.ledger.queries import Search, find, holdings, progress
from tests.testbed.ledger import HOUR, entry, filled, spiffe

ZTUNNEL = "istio-system/ztunnel"
NEW = {"epoch": 2, "signer": "c" * 64, "age": HOUR / 2}


@pytest.mark.slow
def test_each_filter_selects_its_own_entries_newest_first(ledger_url):
    now, middle = utc_now(), entry(2, "shop/pay", age=2 * HOUR, node="node-2")
    entries = entry(1, age=30 * HOUR), middle, entry(3, "blog/web", root="d1" * 32, signer="e2" * 32)
    with filled(ledger_url, *entries) as database:

        def found(limit=9, **terms):
            return "".join(each.serial for each in find(database, Search(**terms), limit))

        assert found() == "321"
        assert found(limit=2) == found(valid_at=now) == "32"
        assert found(identity=spiffe("shop/cart")) == "1"
        assert found(namespace="shop") == found(root="bbbbbb") == "21"
        assert found(node="node-2") == found(serial="2") == found(namespace="shop", valid_at=now) == "2"
        assert found(root="d1d1d1") == found(root="e2e") == "3"
        assert found(root="1d") == ""
        assert found(since=time_of(middle.issued_at)) == "32"
        assert found(until=time_of(middle.issued_at)) == "1"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("search", "index"),
    [
        (Search(identity=spiffe("shop/app7"), valid_at=utc_now()), ["citadel_by_identity"]),
        (Search(identity=spiffe("shop/app7"), since=utc_now() - 9 * HOUR), ["citadel_by_identity"]),
        (Search(serial="7"), ["sqlite_autoindex_citadel_certificates", "citadel_certificates_pkey"]),
    ],
)
def test_a_search_by_identity_or_serial_uses_an_index(ledger_url, search, index):
    with filled(ledger_url, *(entry(number, f"shop/app{number % 1000}") for number in range(3000))) as database:
        explain = "EXPLAIN QUERY PLAN"
        if ledger_url.startswith("postgresql:"):
            database.execute("ANALYZE")
            explain = "EXPLAIN"
        statement, values = search.statement(1001)
        plan = str(database.execute(f"{explain} {statement}", values))
    assert any(name in plan for name in index), plan


def test_a_holder_has_moved_once_its_latest_certificate_is_of_the_newest_epoch(ledger_url):
    vm = {"account": "shop/vm", "pod": "", "node": ""}
    entries = [
        *(entry(1, pod="renewed"), entry(2, pod="renewed", **NEW)),
        entry(3, pod="behind"),
        entry(4, pod="expired", age=25 * HOUR),
        # A ztunnel's successor takes over its node's certificates, and no other node's.
        *(entry(5, caller=ZTUNNEL, pod="ztunnel-old"), entry(6, caller=ZTUNNEL, pod="ztunnel-new", **NEW)),
        entry(7, caller=ZTUNNEL, pod="ztunnel-other", node="node-2", age=2 * HOUR),
        *(entry(8, **vm, peer="10.0.0.8", age=3 * HOUR), entry(9, **vm, peer="10.0.0.9", **NEW)),
    ]
    with filled(ledger_url, *entries) as database:
        moved, total, behind = progress(database, 2, "c" * 64, utc_now(), 20)
        assert (moved, total, [each.serial for each in behind]) == (3, 6, ["3", "7", "8"])
        assert progress(database, 2, "c" * 64, utc_now(), 1) == (3, 6, behind[:1])
        assert progress(database, 2, "another state's", utc_now(), 1).moved == 0
        assert progress(database, 2, "c" * 64, utc_now() + 48 * HOUR, 20) == (0, 0, [])


def test_holdings_count_only_valid_certificates(ledger_url):
    last = entry(1)
    with filled(ledger_url, last, entry(2, age=2 * HOUR), entry(3, age=25 * HOUR)) as database:
        assert holdings(database, utc_now()) == [(last.identity, last.caller, "node-1", 2, last.expires_at)]


def test_a_long_answer_is_read_a_page_at_a_time_with_no_entry_missed_or_repeated(ledger_url, monkeypatch):
    monkeypatch.setattr("citadel.ledger.queries.PAGE", 4)
    entries = [entry(number)._replace(issued_at=number // 6) for number in range(1, 16)]
    with filled(ledger_url, *entries) as database:
        execute, pages = database.execute, []
        monkeypatch.setattr(database, "execute", lambda *args: pages.append(execute(*args)) or pages[-1])
        found = find(database, Search(), 14)
        assert (next(found).serial, len(pages)) == ("f", 1)
        assert "".join(each.serial for each in found) == "edcba98765432"
        assert [len(page) for page in pages] == [4, 4, 4, 2]
