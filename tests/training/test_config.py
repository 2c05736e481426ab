"""Reading and validating training configs."""

import pytest
from support import ORL, run_cli

from faceroute.errors import InvalidConfig
from faceroute.training.config import list_config_names, read_config


def write_config(directory, text):
    path = directory / "custom.toml"
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    ("setting", "component"),
    [('matcher = "Nearest"', "Nearest"), ('reducers = [{ part = "pca", component = 9 }]', "pca")],
)
def test_an_invalid_component_is_rejected_before_any_photo_is_read(tmp_path, setting, component):
    config_path = write_config(tmp_path, f'detector = "mtcnn"\n[routes.a]\ndescriptor = "hog"\n{setting}')
    result = run_cli("train", ORL, "--out", tmp_path / "bundle", "--config", config_path, "--bundle", "offline")
    assert result.exit_code == 2
    assert result.stderr.startswith("Error")
    assert component in result.stderr


def test_shipped_configs_are_read_by_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert {name: list(read_config(name).routes) for name in list_config_names()} == {
        "backup": ["perceptron", "template"],
        "firefly": ["recurrent"],
        "reduction": ["resnet"],
        "survey": ["dct", "kpca", "pca", "lpp", "ica", "lda", "gabor"],
        "classic": ["pca", "lda", "ilda"],
        "default": ["pca", "lda", "ilda", "tiny", "dcnn", "fusion"],
        "offline": ["pca", "lda", "ilda", "tiny", "fusion"],
        "published": ["pca", "lda", "ilda", "dcnn", "fusion"],
    }


@pytest.mark.parametrize("path", ["configs/classic.toml", "classic.toml"])
def test_a_shipped_config_is_read_by_its_path_from_any_directory(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    assert read_config(path) == read_config("classic")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fmr = ", "not TOML"),
        ('fmrr = 0.1\n[routes.a]\ndescriptor = "tiny"', "fmrr: no such key"),
        ('fmr = 5\n[routes.a]\ndescriptor = "tiny"', "fmr"),
        ('[routes.a]\nfuses = ["b"]', "listed before"),
        ("[routes.a]", "toml: route a needs either a descriptor"),
        ('[routes."a/b"]\ndescriptor = "tiny"', "pattern"),
        ('[routes.a]\ndescriptor = "tiny"\n[selector]\nkind = "ranges"', "must end with a rule"),
        ('treatments = ["turn", "turn"]\n[routes.a]\ndescriptor = "tiny"', "each treatment once"),
        ('[routes.a]\ndescriptor = "hog"\nfmr_share = 0.95\n[routes.b]\ndescriptor = "tiny"', "at most 0.9.*got 0.95"),
    ],
)
def test_an_invalid_config_raises_an_error_that_names_the_cause(tmp_path, text, message):
    with pytest.raises(InvalidConfig, match=message):
        read_config(write_config(tmp_path, text))
