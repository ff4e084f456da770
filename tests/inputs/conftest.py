import json
from typing import NamedTuple

import pytest

from tests.support import rows_in, served


class Answer(NamedTuple):
    score: float
    anomalous: bool
    boxes: list


@pytest.fixture(params=["python", "command", "server"])
def inspect(request, recipe, image_run, image_model, tmp_path, capsys):
    """Through each interface: the answers for the files that it can read, and its messages on the rest."""

    def python(paths):
        errors = []
        verdicts = image_model.predict(paths, on_error=lambda _, error: errors.append(str(error)))
        return [Answer(v.score, v.anomalous, [list(r.box) for r in v.regions]) for v in verdicts], errors

    def command(paths):
        status = recipe.main(["predict", "--model", image_run / "model", "--out", tmp_path / "out", *paths])
        errors = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error")]
        assert status == bool(errors)
        return [
            Answer(float(x["score"]), x["anomalous"] == "true", [r["box"] for r in json.loads(x["regions"])])
            for x in rows_in(tmp_path / "out")
        ], errors

    def server(paths):
        with served(image_model) as client:
            replies = [client.post("/predict", files={"file": (x.name, x.read_bytes())}) for x in paths]
        assert {reply.status_code for reply in replies} <= {200, 400}
        answers = [reply.json() for reply in replies if reply.is_success]
        errors = [reply.json()["detail"] for reply in replies if not reply.is_success]
        return [Answer(x["score"], x["anomalous"], [r["box"] for r in x["regions"]]) for x in answers], errors

    return {"python": python, "command": command, "server": server}[request.param]
