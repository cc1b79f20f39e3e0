import pytest

from lightning_distrain.errors import ConfigurationError
from lightning_distrain.tunnel import tokens


@pytest.mark.parametrize("saved_as", ["{}", "{}\r\n", "\ufeff{}\n", " {} "])
def test_a_token_is_read_as_people_save_it(monkeypatch, saved_as):
    monkeypatch.setenv(tokens.VARIABLE, saved_as.format(token := tokens.new()))
    assert tokens.from_environment() == token


@pytest.mark.parametrize("weak", ["", " ", "hunter2", "x" * 64, "0123456789abcdef" * 4, "long" * 1000])
def test_a_weak_token_is_refused_without_being_shown(monkeypatch, weak):
    monkeypatch.setenv(tokens.VARIABLE, weak)
    with pytest.raises(ConfigurationError, match="distrain token") as caught:
        tokens.from_environment()
    assert not weak.strip() or weak not in str(caught.value)
