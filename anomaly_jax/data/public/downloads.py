"""Checksummed downloads of the benchmark sets, into the user's cache."""

import logging
import shutil
from pathlib import Path
from typing import NamedTuple

import platformdirs
from filelock import FileLock

from anomaly_jax.data.public.archives import ARCHIVE_ERRORS, unpack
from anomaly_jax.errors import UserError

log = logging.getLogger(__name__)


class Download(NamedTuple):
    terms: str
    files: dict[str, str]
    """The SHA-256 of each URL."""


def _idx_files(folder: str, *checksums: str) -> dict[str, str]:
    names = (
        f"{split}-{kind}-ubyte.gz" for split in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")
    )
    return {f"{folder}/{name}": checksum for name, checksum in zip(names, checksums, strict=True)}


DOWNLOADS = {
    "mvtec": Download(
        "MVTec AD (Bergmann et al., CVPR 2019), © MVTec Software GmbH, CC BY-NC-SA 4.0: non-commercial use",
        {
            "https://mvtec-datasets.com/datasets/mvtec_anomaly_detection/mvtec_anomaly_detection.tar.xz": (
                "cf4313b13603bec67abb49ca959488f7eedce2a9f7795ec54446c649ac98cd3d"
            )
        },
    ),
    "btad": Download(
        "BTAD (Mishra et al., ISIE 2021), CC BY-SA 4.0",
        {
            "https://avires.dimi.uniud.it/papers/btad/btad.zip": (
                "461c9387e515bfed41ecaae07c50cf6b10def647b36c9e31d239ab2736b10d2a"
            )
        },
    ),
    "visa": Download(
        "VisA (Zou et al., ECCV 2022), CC BY 4.0",
        {
            "https://amazon-visual-anomaly.s3.us-west-2.amazonaws.com/VisA_20220922.tar": (
                "2eb8690c803ab37de0324772964100169ec8ba1fa3f7e94291c9ca673f40f362"
            )
        },
    ),
    "mnist": Download(
        "MNIST (LeCun, Cortes and Burges); see its publisher for the terms",
        _idx_files(
            "https://storage.googleapis.com/cvdf-datasets/mnist",
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ),
    ),
    "fashion_mnist": Download(
        "Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), MIT licence",
        _idx_files(
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        ),
    ),
    "cifar10": Download(
        "CIFAR-10 (Krizhevsky, 2009); see its publisher for the terms",
        {
            "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz": (
                "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
            )
        },
    ),
    "coil100": Download(
        "COIL-100 (Nene, Nayar and Murase, 1996), for research use; see its publisher for the terms",
        {
            "http://www.cs.columbia.edu/CAVE/databases/SLAM_coil-20_coil-100/coil-100/coil-100.zip": (
                "fcb4b8b01c0778f416d8d7a09f45082c4f7075cc74743dcddd5c44307bd4afe7"
            )
        },
    ),
    "ucsd": Download(
        "UCSD Anomaly Detection (Mahadevan, Li, Bhalodia and Vasconcelos, CVPR 2010); please cite it",
        {
            "http://www.svcl.ucsd.edu/projects/anomaly/UCSD_Anomaly_Dataset.tar.gz": (
                "2329af326951f5097fdd114c50e853957d3e569493a49d22fc082a9fd791915b"
            )
        },
    ),
}


def _add_file(url: str, sha256: str, archives: Path, unpacked: Path) -> None:
    from anomaly_jax.data.public.transfer import download_file  # requests is slow to import

    file = archives / url.rpartition("/")[2]
    try:
        download_file(url, sha256, file)
        unpack(file, file.name, unpacked)
    except UserError as error:
        raise UserError(
            f"{url}: {error}; run again, or get the data set from its publisher and pass --data"
        ) from error
    except OSError as error:
        raise UserError(
            f"{file}: cannot be stored and unpacked ({error.strerror or error}); "
            "what was downloaded is kept for the next run"
        ) from error
    except ARCHIVE_ERRORS as error:
        raise UserError(
            f"{file}: cannot be unpacked ({' '.join(str(error).split())}); unpack it yourself and pass --data"
        ) from error


def fetch(name: str, download: Download, cache: Path | None = None) -> Path:
    """Downloads a data set on first use. What has arrived is kept until all of it is unpacked.

    Args:
        name: the name of its folder.
        download: its terms, which are logged, and its files.
        cache: where the folder is made, in place of the user's cache.

    Returns:
        The folder, which exists only when it is complete.
    """
    log.info("%s", download.terms)
    cache = cache or platformdirs.user_cache_path("rdcfa-jax") / "data"
    cache.mkdir(parents=True, exist_ok=True)
    folder, archives, unpacked = cache / name, cache / f"{name}.download", cache / f"{name}.unpacking"
    with FileLock(cache / f"{name}.lock"):
        if folder.exists():
            return folder
        archives.mkdir(exist_ok=True)
        shutil.rmtree(unpacked, ignore_errors=True)  # a run that was killed leaves it behind
        unpacked.mkdir()
        try:
            for url, sha256 in download.files.items():
                _add_file(url, sha256, archives, unpacked)
            entries = list(unpacked.iterdir())
            (entries[0] if len(entries) == 1 and entries[0].is_dir() else unpacked).rename(folder)
        finally:
            shutil.rmtree(unpacked, ignore_errors=True)
        shutil.rmtree(archives)
    return folder
