"""The served page, end to end in headless Chromium."""

from image_generation import write_image_dataset
from playwright.sync_api import expect
from serving import start_server

from handful import load

MARKUP_LABEL = "<img src=x onerror=alert(1)> & é/#?"
DROP_SCRIPT = """(zone, files) => {
    const dataTransfer = new DataTransfer();
    for (const [name, bytes] of files) dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    zone.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""

expect.set_options(timeout=30_000)


def test_page_builds_corrects_and_downloads_classifier(
    page, encoder_options, train_directory, test_directory, tmp_path
):
    request_urls, cards, result = [], page.locator(".class"), page.locator(".result").first
    page.on("request", lambda request: request_urls.append(request.url))
    page.on("dialog", lambda dialog: dialog.accept())

    def add_class(name):
        page.get_by_label("Name of a new class").fill(name)
        page.get_by_role("button", name="Add class").click()

    def drop_files(zone, *files):
        zone.evaluate(DROP_SCRIPT, [[file.name, list(file.read_bytes())] for file in files])

    with start_server(tmp_path, *encoder_options) as server:
        page.set_viewport_size({"width": 360, "height": 700})
        page.goto(server.url)
        drop_files(page.locator("#query-zone"), test_directory / "red" / "1-0.png")
        expect(page.get_by_role("alert")).to_contain_text("at least two classes")
        expect(page.locator("#download")).to_be_disabled()
        page.get_by_role("button", name="Close").click()

        for name in (MARKUP_LABEL, "green", "extra"):
            add_class(name)
        (tmp_path / "notes.png").write_text("not an image")
        (tmp_path / ".DS_Store").write_text("metadata")
        drop_files(
            cards.nth(0), tmp_path / "notes.png", tmp_path / ".DS_Store", *train_directory.glob("red/*")
        )
        cards.nth(1).locator("input").set_input_files(list(train_directory.glob("green/*")))
        drop_files(cards.nth(2), *train_directory.glob("blue/*"))
        expect(cards.locator(".note")).to_have_text(["5 examples"] * 3)
        expect(page.locator("#alerts li")).to_have_count(1)
        expect(page.get_by_role("alert")).to_contain_text("notes.png: not an image")
        page.get_by_role("button", name="Close").click()
        expect(page.locator("#accuracy")).to_contain_text("accuracy: 100%")
        cards.nth(2).get_by_role("button", name="Remove", exact=True).click()
        cards.nth(1).locator(".example button").first.click()
        expect(cards.locator(".note")).to_have_text(["5 examples", "4 examples"])

        page.locator("#query-zone input").set_input_files(test_directory / "red" / "1-0.png")
        expect(result.locator("h3")).to_have_text(MARKUP_LABEL)
        expect(result.locator(".confidence")).to_contain_text("% sure")
        expect(result.locator(".heatmap")).to_have_js_property("naturalWidth", 224)

        first_image, second_image = sorted(
            write_image_dataset(tmp_path / "new", {"blue": 2}, seed=3).glob("*/*")
        )
        drop_files(page.locator("#query-zone"), first_image)
        expect(result.locator(".unknown")).to_be_visible()
        expect(result).not_to_contain_text("sure")
        add_class("blue")
        result.get_by_label("The right class").select_option("blue")
        result.get_by_role("button", name="Add").click()
        expect(result.locator("h3")).to_have_text("blue")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360

        expect(page.locator("#unsaved")).to_be_visible()
        with page.expect_download() as download:
            page.locator("#download").click()
        model = load(download.value.path())
        assert model.summary_.counts == {MARKUP_LABEL: 5, "blue": 1, "green": 4}
        assert model.predict(second_image).tolist() == ["blue"]

        page.reload()
        expect(cards.locator("h3")).to_have_text([MARKUP_LABEL, "green", "blue"])
        expect(cards.locator("img").first).to_have_js_property("naturalWidth", 224)
        expect(page.locator("#unsaved")).to_be_hidden()
        assert all(url.startswith((server.url, "data:")) for url in request_urls)
        server.process.terminate()
        assert server.process.communicate(timeout=60) == ("", "")
