import subprocess
import sys

import pytest
import torch

from metarank_core.errors import InputError
from metarank_core.zoo.entries import ZooEntry
from metarank_core.zoo.loading import load_network
from metarank_core.zoo.resolve import default_zoo, resolve_models
from metarank_core.zoo.spec import ModelSpec, Preprocessing
from metarank_core.zoo.timm_backbone import describe, skeleton


@pytest.mark.parametrize("name", default_zoo())
def test_the_default_zoo_says_what_timm_says(name):
    assert describe(ZooEntry(model=name)) == default_zoo()[name].model_copy(update={"learning_rates": ()})


def test_no_request_gives_the_nine_and_dinov2_runs_at_224():
    specs = {spec.architecture: spec for spec in resolve_models()}
    assert len(specs) == 9
    assert specs["vit_small_patch14_dinov2"].preprocessing.size == 224


def test_a_short_name_gets_its_tag_and_counts_once():
    assert resolve_models("resnet18, resnet18.a1_in1k") == [default_zoo()["resnet18.a1_in1k"]]


def test_a_wildcard_lists_pretrained_weights():
    names = [spec.name for spec in resolve_models("resnet18.a*")]
    assert names == ["resnet18.a1_in1k", "resnet18.a2_in1k", "resnet18.a3_in1k"]


def test_a_repository_is_pinned_to_its_commit():
    (spec,) = resolve_models("timm/resnet18.a1_in1k")
    assert spec.source.startswith("hf-hub:timm/resnet18.a1_in1k@")
    assert (spec.architecture, spec.parameters) == ("resnet18", 11_689_512)
    assert torch.equal(load_network(spec).fc.weight, load_network(default_zoo()["resnet18.a1_in1k"]).fc.weight)


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ("resnet18,resnett50", "Did you mean resnet50"),
        ("resnet18.a1_in1", "Did you mean resnet18.a1_in1k"),
        ("nothing_*", "No pretrained timm model matches"),
        ("best.pt", "needs its architecture"),
        ("resnet18=missing.pt", "missing.pt does not exist"),
        ("../x", "not a model folder"),
        ("missing.toml", "cannot be read"),
    ],
)
def test_a_wrong_name_is_refused_with_its_cause(request_, message):
    with pytest.raises(InputError, match=message):
        resolve_models(request_)


def test_a_zoo_file_sets_names_and_preprocessing(tmp_path):
    (tmp_path / "zoo.toml").write_text('models = ["resnet18", {model = "resnet18", size = 96, name = "small"}]')
    plain, small = resolve_models(str(tmp_path / "zoo.toml"))
    assert (small.name, small.preprocessing.size) == ("small", 96)
    assert small.key != plain.key
    assert small.identity != plain.identity == "resnet18.a1_in1k"


def test_a_misspelt_field_of_a_zoo_file_is_named(tmp_path):
    (tmp_path / "zoo.toml").write_text('models = [{model = "resnet18", sise = 96}]')
    with pytest.raises(InputError, match="sise"):
        resolve_models(str(tmp_path / "zoo.toml"))


def test_models_that_were_seen_before_need_no_torch():
    resolve_models("timm/resnet18.a1_in1k")
    code = (
        "import sys; from metarank_core.zoo.resolve import resolve_models; "
        "print(len(resolve_models('default,timm/resnet18.a1_in1k')), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["10", "False"]


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("convnext_tiny.fb_in22k_ft_in1k_384", 224),
        ("vit_tiny_patch16_384", 224),
        ("swinv2_tiny_window8_256", 256),
        ("resnet18.a3_in1k", 160),
        ("halonet26t", 256),
        ("bat_resnext26ts", 256),
    ],
)
def test_a_model_runs_at_its_native_size_up_to_224_if_it_can(name, size):
    (spec,) = resolve_models(name)
    assert spec.preprocessing.size == size
    least = spec.seeing("whole", 1).preprocessing.size
    assert least == (64 if size <= 224 else size)
    assert skeleton(spec.source, least)(torch.zeros(1, 3, least, least, device="meta")).shape == (1, 1000)


@pytest.mark.parametrize("size", [96, 224])
def test_a_stated_size_is_never_changed(tmp_path, size):
    (tmp_path / "zoo.toml").write_text(f'models = [{{model = "resnet18", size = {size}}}]')
    (spec,) = resolve_models(str(tmp_path / "zoo.toml"))
    assert spec.seeing("whole", 32).preprocessing.size == size


def test_a_stated_size_below_what_the_architecture_needs_is_refused(tmp_path):
    (tmp_path / "zoo.toml").write_text('models = [{model = "halonet26t", size = 128}]')
    with pytest.raises(InputError, match="at least 256"):
        resolve_models(str(tmp_path / "zoo.toml"))


def test_keys_and_identities_survive_new_fields(tmp_path):
    class Wider(Preprocessing):
        antialias: bool = True

    (tmp_path / "zoo.toml").write_text('models = ["resnet18", {model = "resnet18", size = 96, name = "small"}]')
    plain, small = resolve_models(str(tmp_path / "zoo.toml"))
    assert (plain.key, small.key, small.identity) == (
        "3934d793f4ea5c716af13c30abba7496",
        "044fe3e43e2f85c75282a81b0c63e8de",
        "resnet18@02adbf792e84",
    )
    wider = plain.model_copy(update={"preprocessing": Wider(**plain.preprocessing.model_dump())})
    assert wider.key == plain.key
    stored = plain.model_dump() | {"novel": 1, "preprocessing": wider.preprocessing.model_dump()}
    assert ModelSpec.model_validate(stored) == plain
