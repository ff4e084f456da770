import os
import shutil
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from hypothesis import settings

import rdcfa_jax
from anomaly_jax.allocator import keep_freed_memory
from anomaly_jax.data.public.synthetic import synthetic_parts
from tests.support import RECIPES, RUNNER, VIDEO, street, write_dataset, write_video

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Each of the two workers has one core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
keep_freed_memory()
# Half of the tests' time is compiling. XLA stops at a flag that it does not know, hence the version.
if version("jaxlib").startswith("0.10."):
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=1 "
        "--xla_cpu_parallel_codegen_split_count=1",
    )
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def common_folder(tmp_path_factory, worker_id):
    """The same for all workers."""
    own = tmp_path_factory.getbasetemp()
    return own if worker_id == "master" else own.parent


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(common_folder):
    """Workers and subprocesses share what they compile, and leave the user's cache alone."""
    folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(common_folder / "compiled"))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
    import jax

    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@pytest.fixture(scope="module", autouse=True)
def few_executables():
    """Linux limits a process's memory maps, and each compiled function takes some until it is dropped."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_text().count("\n") > 30_000:
        import jax

        jax.clear_caches()


@pytest.fixture(scope="session")
def parts():
    return synthetic_parts(train=24, test=6)


@pytest.fixture(scope="session")
def parts_folder(parts, tmp_path_factory):
    return write_dataset(parts, tmp_path_factory.mktemp("parts"))


@pytest.fixture(scope="session")
def finished_run(common_folder, tmp_path_factory):
    """Trains a recipe once for all workers, and gives each a copy of the run."""

    def run(name, data, recipe=None):
        trained = common_folder / name
        with FileLock(common_folder / f"{name}.lock"):
            if not (trained / "report.html").exists():
                (recipe or RECIPES[name]).fit(data, workdir=trained)
        return shutil.copytree(trained, tmp_path_factory.mktemp(name), dirs_exist_ok=True)

    return run


@pytest.fixture(scope="session")
def published_run(finished_run, parts_folder):
    return finished_run("published_run", parts_folder)


@pytest.fixture(scope="session")
def default_run(finished_run, parts_folder):
    return finished_run("default_run", parts_folder)


@pytest.fixture(scope="session")
def default_model(default_run):
    return rdcfa_jax.load(default_run / "model")


@pytest.fixture(scope="session", params=["published_run", "default_run"])
def any_run(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def any_model(any_run):
    return rdcfa_jax.load(any_run / "model")


@pytest.fixture(scope="session")
def pixel_run(finished_run):
    return finished_run("pixel_run", None)


@pytest.fixture(scope="session")
def feature_run(finished_run, parts_folder):
    return finished_run("feature_run", parts_folder)


@pytest.fixture(params=RECIPES)
def recipe_name(request):
    return request.param


@pytest.fixture
def recipe(recipe_name):
    """Each method's published and default recipe for images."""
    return RECIPES[recipe_name]


@pytest.fixture
def image_run(request, recipe_name):
    return request.getfixturevalue(recipe_name)


@cache
def _loaded(name, run):
    return RECIPES[name].load(run / "model")


@pytest.fixture
def image_model(recipe_name, image_run):
    return _loaded(recipe_name, image_run)


@pytest.fixture(scope="session")
def footage(tmp_path_factory):
    root = tmp_path_factory.mktemp("street")
    for seed in range(4):
        write_video(root / f"train/{seed}.mkv", street(seed, 130))
    write_video(root / "test/run.mkv", street(9, 70, RUNNER))
    np.save(root / "test/run.npy", np.isin(np.arange(70), RUNNER))
    return root


@pytest.fixture(scope="session")
def video_run(finished_run, footage):
    return finished_run("video_run", footage, VIDEO)


@pytest.fixture(scope="session")
def video_model(video_run):
    return VIDEO.load(video_run / "model")


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


@pytest.fixture
def page(browser):
    """A tab, in which an error of the page's script fails the test."""
    tab, errors = browser.new_page(viewport={"width": 1200, "height": 900}), []
    tab.on("pageerror", lambda error: errors.append(error))
    yield tab
    tab.close()
    assert not errors


@pytest.fixture(scope="session")
def mvtec():
    folder = Path(os.environ.get("MVTEC_DIR") or Path(__file__).parents[2] / "shared/data/mvtec")
    if not folder.is_dir():
        pytest.skip("needs MVTec AD; set MVTEC_DIR")
    return folder
