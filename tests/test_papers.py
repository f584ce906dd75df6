"""The papers' recipes train, export and serve. They run small here, with no downloaded weights."""

import json
import re

import numpy as np
import pytest
from typer.testing import CliRunner

from generated import RECIPE, b_scan, encoded, fundus, write_table
from maculens import Analyzer
from maculens.cli import app
from maculens.datasets.cases import Case
from maculens.datasets.labels import read_cases
from maculens.documents.maps import read_levels
from maculens_training.comparison.folds import score
from maculens_training.comparison.summary import report
from maculens_training.model.inheritance import read_network
from maculens_training.model.loop import fit
from maculens_training.model.network import Network
from maculens_training.recipes.schema import SHIPPED, read_recipe
from maculens_training.stages import export_stage

SMALL = ["preprocessing={width=64, height=64}", "network.pretrained=false", "schedule.epochs=1"]


def cases_for(recipe, folder):
    rng, cases = np.random.default_rng(0), []
    for index in range(8):
        (fundus if recipe.modality == "fundus" else b_scan)(index).save(folder / f"{index}.png")
        count = len(recipe.vocabulary.findings)
        labels = rng.integers(2, size=count)
        if recipe.vocabulary.exclusive:
            labels = np.eye(count)[index % count]
        cases.append(Case(folder / f"{index}.png", "train", str(index), np.float32(labels)))
    return cases


def served(recipe, folder, **options):
    cases = cases_for(recipe, folder)
    return Analyzer(export_stage(fit(recipe, cases, folder, **options), None, "", cases))


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.toml")), ids=lambda path: path.stem)
def test_each_shipped_recipe_and_its_teachers_can_be_read(path):
    recipe = read_recipe(path.stem)
    undone = re.findall(r"(\w+) = false", path.read_text()) if "extends" in path.read_text() else []
    assert undone == []
    assert all(read_recipe(name).vocabulary == recipe.vocabulary for name in recipe.teachers)


@pytest.mark.parametrize(
    ("name", "lesions"), [("morano-max", 9), ("morano-fc", 9), ("morano-ao", 0)]
)
def test_a_vgg_recipe_serves_one_pass(name, lesions, tmp_path):
    recipe = read_recipe(name, [*SMALL, "network.dense=[32, 32]"])
    analysis = served(recipe, tmp_path).analyze(encoded(fundus()), passes=100)
    assert (analysis.passes, len(analysis.lesions)) == (1, lesions)
    assert {read_levels(f.map).size for f in analysis.lesions.values()} <= {(4, 4)}
    if name == "morano-max":
        highest = max(finding.probability for finding in analysis.lesions.values())
        assert analysis.classes["amd"].probability == highest


def test_the_oct_paper_drops_out_at_every_depth_and_repeats_itself(tmp_path):
    earlier = Network(read_recipe("singh-kermany", SMALL))
    recipe = read_recipe("singh", [*SMALL, "passes=40", "schedule.head_rate=1e-9"])
    analyzer = served(recipe, tmp_path, start_from=earlier)
    layers = analyzer.bundles["singh"].manifest.sampling.dropout
    assert [(layer.shape[0], layer.rate) for layer in layers] == [
        (16, 0.2),
        (32, 0.2),
        (64, 0.2),
        (512, 0.3),
    ]
    first, second = (analyzer.analyze(encoded(b_scan()), explain=True) for _ in range(2))
    assert first == second
    assert (first.passes, first.lesions, read_levels(first.explanation).size) == (40, {}, (64, 64))
    assert np.ptp(first.classes["amd"].interval) > 0
    tuned = read_network(next(tmp_path.glob("export-*"))).head.output.weight.detach()
    assert np.allclose(tuned[:3], earlier.head.output.weight.detach(), atol=1e-6)


def test_compare_scores_each_fold_and_another_source(tmp_path):
    table = write_table(tmp_path, 60)
    for name in ("fc", "max"):
        recipe = RECIPE.replace('"toy"', f'"{name}"').replace("context = 8", "")
        design = f'[network]\ndiagnosis = "{name}"\nclass_maps = false'
        (tmp_path / f"{name}.toml").write_text(recipe.replace("[network]", design))
    arguments = [
        "compare",
        *map(str, sorted(tmp_path.glob("*.toml"))),
        "--folds=2",
        "--set=schedule.epochs=50",
    ]
    arguments += [f"--labels={table}", f"--other={table}", f"--out={tmp_path / 'out'}"]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    folds = json.loads((tmp_path / "out" / "comparison.json").read_text())["folds"]["max"]
    assert [set(fold) for fold in folds] == [{"held out", "all"}] * 2
    assert all(
        fold["held out"][name]["auc"] > 0.8 for fold in folds for name in ("amd", "drusen map")
    )


def test_merged_lesions_count_as_their_highest(tmp_path):
    recipe = read_recipe("morano-fc", [*SMALL, "network={trunk='test_resnet', stages=[2]}"])
    write_table(tmp_path, 10)
    rows = "".join(f"{index}.png,test,1,{index % 2},0\n" for index in range(10))
    (tmp_path / "t.csv").write_text(f"image,split,amd,fibrosis,others\n{rows}")
    cases, network = read_cases(tmp_path / "t.csv", recipe.vocabulary), Network(recipe).eval()
    assert set(score(network, cases, {})) == {"fibrosis", "drusen map"}
    assert set(score(network, cases, recipe.merged_lesions)) == {"others", "drusen map"}


def test_the_summary_has_means_deviations_and_a_paired_t_test(tmp_path):
    def folds(*aucs):
        return [{"held out": {"amd": {"auc": auc, "roc": [auc] * 101}}} for auc in aucs]

    means, tests = report({"a": folds(0.7, 0.8, 0.9), "b": folds(0.4, 0.6, 0.5)}, tmp_path)
    assert means.rows == [["held out", "amd", "0.800 ± 0.100", "0.500 ± 0.100"]]
    assert tests.rows == [["held out", "amd", "0.035"]]  # t = 5.196 with 2 degrees of freedom
