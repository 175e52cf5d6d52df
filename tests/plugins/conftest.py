import pytest
from support import abacus as test_plugin
from support import ranks


@pytest.fixture(scope="session")
def abacus(tmp_path_factory):
    """The variables that choose the plugin in abacus.cpp."""
    return test_plugin.build(tmp_path_factory.mktemp("abacus"))


@pytest.fixture
def use(abacus, monkeypatch, tmp_path):
    """Gives the plugin to fresh processes. It takes more variables."""

    def choose(**more):
        variables = abacus | {"ABACUS_LOG": str(tmp_path / "log")} | more
        monkeypatch.setattr(ranks, "extra_environment", variables)

    choose()
    return choose
