"""The station's page, in a browser."""

from concurrent.futures import ThreadPoolExecutor

import httpx
from playwright.sync_api import expect

from tests.rdcfa.test_teaching import PLACES, scratched
from tests.station.support import encoded, free_port, running
from tests.support import TOKEN, images_of, spotted

expect.set_options(timeout=180_000)
DROP = """([bytes, name]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
}"""


def test_from_marked_verdicts_to_the_swapped_model_and_back(page, default_model, parts, tmp_path):
    good, gear = images_of(parts.train, "gear"), parts.test[0].image
    stamped, faint = spotted(gear, 80, 150, 12), scratched(gear, PLACES[0], depth=12)
    lenient = default_model.calibrate(threshold=1.02 * default_model.predict(faint)[0].score)
    lenient.save(tmp_path / "model")
    options, port, requests = (f"--store={tmp_path}/store",), free_port(), []
    page.on("request", lambda request: requests.append(request.url))
    with (
        running(tmp_path / "model", *options, port=port) as (_, url),
        httpx.Client(base_url=url, timeout=120, trust_env=False) as client,
    ):

        def post(pixels, part_id=""):
            return client.post("/predict", content=encoded(pixels), params={"part_id": part_id}).json()

        for image in good[:10]:
            post(image)
        assert not post(faint, "missed")["anomalous"]
        page.goto(url)
        page.evaluate(DROP, [list(encoded(stamped)), "<b>stamp.png"])
        expect(page.locator("#latest-label")).to_have_text("Defect")
        page.wait_for_function("document.querySelector('#latest .heat')?.naturalWidth > 1")
        page.reload()
        page.click("tr:has-text('<b>stamp.png') >> text=It is good")
        for token in ("wrong", TOKEN):
            page.fill("#answer", token)
            page.click("#question-ok")
        expect(page.locator("#marked")).to_contain_text(": 1")
        page.fill("#search", "missed")
        expect(page.locator("#history tr")).to_have_count(2)
        page.click("text=It has a defect")
        page.fill("#answer", "scratch")
        page.click("#question-ok")
        expect(page.locator("#marked")).to_contain_text(": 2")

        def run_until_swapped():
            answers = [post(good[0])]
            while answers[-1]["model"] == lenient.id and len(answers) < 2000:
                answers.append(post(good[0]))
            return answers

        with ThreadPoolExecutor(1) as pool:
            line = pool.submit(run_until_swapped)
            page.click("#learn")
            expect(page.locator("#figures")).to_contain_text("Marked good parts that pass: 0 -> 1 of 1")
        assert [x["id"] for x in line.result()] == list(range(13, 13 + len(line.result())))
        assert post(stamped)["outcome"] == "good" and post(faint)["defect_type"] == "scratch"
        new = client.get("/health").json()["model"]

    expect(page.locator("#latest-label")).to_have_text("No connection")
    with running(tmp_path / "model", *options, port=port):
        expect(page.locator("#latest-label")).to_have_text("Defect: scratch")
        assert new in page.inner_text("#about") and not page.is_visible("#offline")
        page.click("#back")
        expect(page.locator("#about")).to_contain_text(lenient.id)
        expect(page.locator("#marked")).to_contain_text(": 2")
        page.set_input_files("#file", {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"hello"})
        expect(page.locator("#latest.unsure")).to_contain_text("notes.txt: cannot be read")
    assert all(address.startswith((url, "data:")) for address in requests)
