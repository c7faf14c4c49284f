import re

from tests.testbed.process import REPOSITORY


def test_each_promise_on_the_security_page_names_tests_that_exist():
    page = (REPOSITORY / "docs/security.md").read_text()
    promises = re.findall(r"^\| .*", page.partition("## Promises")[2].partition("\n## ")[0], re.MULTILINE)[1:]
    sources = "".join(path.read_text() for path in (REPOSITORY / "tests").rglob("test_*.py"))
    assert promises
    assert [row for row in promises if "`test_" not in row] == []
    assert set(re.findall(r"`(test_\w+)`", page)) - set(re.findall(r"def (test_\w+)\(", sources)) == set()
