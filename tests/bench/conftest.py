import pytest

from ortops._bench import machine


@pytest.fixture(autouse=True)
def shortest_timing(monkeypatch):
    monkeypatch.setattr(machine, "_SECONDS", {"cpu": 0, "cuda": 0})
    monkeypatch.setattr(machine, "_LEAST_TURNS", {"cpu": 1, "cuda": 1})
