import sys
from types import SimpleNamespace

import pandas as pd
import pytest
import uci


def stand_in_for_uci(monkeypatch, fetch):
    monkeypatch.delenv("JAXCONF_DATA", raising=False)
    monkeypatch.setitem(sys.modules, "ucimlrepo", SimpleNamespace(fetch_ucirepo=fetch))


def test_a_download_is_split_into_features_and_target(monkeypatch):
    stand_in_for_uci(
        monkeypatch, lambda id: SimpleNamespace(data=SimpleNamespace(original=pd.DataFrame([[id, "a"]])))
    )
    assert [x.tolist() for x in uci.load("dry_bean")] == [[[602]], ["a"]]


def test_a_failed_download_says_how_to_supply_the_file(monkeypatch):
    def offline(id):
        raise ConnectionError

    stand_in_for_uci(monkeypatch, offline)
    with pytest.raises(RuntimeError, match=r"airfoil\.tsv.*JAXCONF_DATA"):
        uci.load("airfoil")
