import json

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from anomaly_jax.config import load_config, run_config, shipped
from anomaly_jax.errors import TrainingFailed
from anomaly_jax.experiments.__main__ import main
from anomaly_jax.experiments.plan import Experiment, Variant
from anomaly_jax.experiments.runner import run_experiment
from cman_jax.settings import SCHEMA as CMAN
from rdcfa_jax.settings import SCHEMA as RD_CFA
from rdcfa_jax.trials import latent_space
from rdcfa_jax.vae import Outputs, loss_terms
from tests.support import PIXELS, SMALL_PUBLISHED, command_runner, flags, street, write_idx, write_video


@pytest.fixture
def cli(capsys):
    return command_runner(main, capsys)


def test_the_grid_is_averaged_shared_and_resumed(tmp_path):
    calls = []

    def trial(config, data, workdir):
        calls.append((config.noise, config.seed))
        if config.noise == 9:
            raise TrainingFailed("it collapsed")
        if len(calls) == 3:
            raise KeyboardInterrupt
        row = {"image_auroc": config.noise + config.seed / 100}
        return {"mean": row, "classes": {"a": row}}

    variants = [
        Variant("low", {"noise": 0.5}, {"a": (51.5,)}),
        Variant("same", {"noise": 0.5}),
        Variant("wild", {"noise": 9}),
    ]
    experiment = Experiment(
        "Noise", "cman_demo", trial, variants, ["image_auroc", "aupro"], by_class=True, seeds=3
    )
    (data := tmp_path / "data").mkdir()
    with pytest.raises(KeyboardInterrupt):
        run_experiment(experiment, "noise", str(data), tmp_path, {})
    text = run_experiment(experiment, "noise", str(data), tmp_path, {})
    assert "| low: a | 51.00 ± 1.00 (51.5) |\n| low | 51.00 ± 1.00 (51.5) |" in text and "AUPRO" not in text
    assert "| same | 51.00 ± 1.00 |" in text and "wild: 3 of the runs failed: it collapsed" in text
    assert len(calls) == 7 and Image.open(tmp_path / "noise.png").width > 300
    (data / "new.png").touch()
    run_experiment(experiment, "noise", str(data), tmp_path, {})
    assert len(calls) == 13


@pytest.mark.parametrize("name", shipped("experiments"))
def test_every_variant_is_a_valid_config(name):
    experiment = run_config(name, Experiment, "experiments")
    configs = [load_config(experiment.recipe, variant.changes) for variant in experiment.variants]
    for config in configs:
        if method := {"cman": CMAN, "rdcfa": RD_CFA}.get(config.method):
            method.configure(config, {})
    assert len({config.to_json() for config in configs}) == len(configs)


def results_in(folder):
    return [json.loads(path.read_text()) for path in folder.glob("runs/*/result.json")]


@pytest.mark.slow
def test_the_roc_curves_have_the_measured_areas(cli, tmp_path):
    assert cli(
        "cman_scores", "--config", "cman_demo", "--seeds", 1, "--workdir", tmp_path, *flags(PIXELS)
    ) == (0, [])
    [result] = results_in(tmp_path)
    for curve, metric in (("combined", "image_auroc"), ("density", "density_auroc")):
        assert np.trapezoid(result["roc"][curve], dx=0.005) == pytest.approx(
            result["mean"][metric], abs=0.005
        )
    assert "(9" not in (tmp_path / "cman_scores.md").read_text()


@pytest.mark.slow
def test_the_discriminators_latents_are_plotted(cli, parts_folder, tmp_path):
    command = "rdcfa_latents", "--config", "demo", "--data", parts_folder, "--workdir", tmp_path, "--seeds", 1
    assert cli(*command, "--only", "RD-CFA", *flags(SMALL_PUBLISHED)) == (0, [])
    [result] = results_in(tmp_path)
    assert (
        np.shape(result["latents"]["plate"]["points"]) == (300, 50)
        and (tmp_path / "rdcfa_latents.png").exists()
    )
    assert not list(tmp_path.glob("runs/*/checkpoints"))


@pytest.mark.slow
def test_scores_over_time_are_plotted(cli, tmp_path):
    write_video(tmp_path / "data/train/a.mkv", street(0, 200))
    write_video(tmp_path / "data/test/b.mkv", street(9, 70, range(20, 50)))
    np.save(tmp_path / "data/test/b.npy", np.isin(np.arange(70), range(20, 50)))
    command = "cman_timelines", "--config", "cman_video", "--data", tmp_path / "data", "--workdir", tmp_path
    assert cli(*command, "--seeds", 1, *flags({"view.size": 111, "samples": 4000})) == (0, [])
    assert results_in(tmp_path)[0]["timelines"][0]["labelled"] == [[20, 50]]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("nothing", "rdcfa_bank"),
        ("rdcfa_bank --only all", "neither; extra"),
        ("rd_vae --config.loss.roh=1", "loss.rho"),
    ],
)
def test_a_mistake_gets_one_line(cli, command, message):
    status, [error] = cli(*command.split())
    assert status == 1 and message in error


def test_rd_vaes_terms_by_hand():
    out = Outputs(jnp.array([[1.0, 1.0]]), jnp.array([[3.0]]), jnp.zeros((1, 1)), jnp.array([[0.0], [1.0]]))
    terms = loss_terms(out, jnp.array([[0.0, 3.0]]), jnp.array([1]), rho=2.0)
    assert {name: x.item() for name, x in terms.items()} == {
        "reconstruction": 5,
        "kld": 4,
        "class_repulsion": 1,
    }


def test_nearest_mean_accuracy_by_hand():
    points = {"a": np.array([[0.0], [0.4], [0.6], [9.0]]), "b": np.array([[2.0]])}
    assert latent_space(points, {"a": np.zeros(1), "b": np.ones(1)})["mean"] == {
        "nearest_mean_accuracy": 0.75
    }


@pytest.mark.slow
def test_rd_vae_clusters_digits(cli, tmp_path):
    from sklearn.datasets import load_digits

    digits = load_digits()
    for split, part in (("train", slice(300, None)), ("t10k", slice(300))):
        write_idx(tmp_path / f"data/{split}-images-idx3-ubyte", 15 * digits.images[part])
        write_idx(tmp_path / f"data/{split}-labels-idx1-ubyte", digits.target[part])
    command = "rd_vae", "--data", tmp_path / "data", "--workdir", tmp_path, "--seeds", 1, "--only", "RD-VAE"
    assert cli(*command, "--config.num_epochs=40") == (0, [])
    assert results_in(tmp_path)[0]["mean"]["nearest_mean_accuracy"] > 0.9
