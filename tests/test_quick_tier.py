"""Otherwise a renamed test would break `make quick` unnoticed, since `make test` does not read its list."""

from tests.support.site import ROOT


def test_every_line_of_the_list_names_a_test():
    lines = (ROOT / "tests/quick.txt").read_text().splitlines()
    assert lines
    for line in lines:
        path, _, name = line.partition("::")
        assert f"def {name.partition('[')[0] + '(' if name else 'test_'}" in (ROOT / path).read_text(), line
