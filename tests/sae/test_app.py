import shutil
import socket
import subprocess
import sys
import time

import psutil
import pytest

from tests.helpers import ROOT
from tests.sae.conftest import ODD_NAME, sae

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@pytest.fixture
def port(indexed, tmp_path):
    folder = shutil.copytree(indexed / "index", tmp_path / "index")
    (tmp_path / "truth.csv").write_text("0,album0/0\n")
    sae(
        "evaluate",
        "--index",
        folder,
        "--queries",
        indexed / "photos/album0",
        "--truth",
        tmp_path / "truth.csv",
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "sae", "app", "--index", folder, "--port", str(port)]
    server = subprocess.Popen(command, cwd=ROOT)
    try:
        sockets = psutil.Process(server.pid).net_connections
        while not (listening := [s.laddr for s in sockets() if s.status == "LISTEN"]):
            assert server.poll() is None
            time.sleep(0.1)
        assert listening == [("127.0.0.1", port)]
        yield port
    finally:
        server.kill()
        server.wait()


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_the_app_in_a_browser(port, indexed):
    expect, requests = playwright.expect, []
    expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=CHROMIUM).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.goto(f"http://127.0.0.1:{port}")
        expect(page.get_by_text("Farthest by cosine")).to_be_visible()
        hits = page.get_by_test_id("stText")
        expect(hits.first).to_contain_text(ODD_NAME)

        page.locator("input[type=file]").set_input_files(indexed / "photos/album0/8.png")
        expect(hits.first).to_contain_text("album0/8.png\nL1 0.000")
        page.get_by_label("Or search by words").fill("red")
        page.keyboard.press("Enter")
        expect(page.get_by_text("Nearest to the words")).to_be_visible()
        page.get_by_text("Concepts", exact=True).click()
        expect(page.get_by_text("Concept, the commonest first")).to_be_visible()
        page.get_by_text("Evaluation", exact=True).click()
        expect(page.get_by_text("micro_ap")).to_be_attached()
        expect(page.get_by_test_id("stException")).to_have_count(0)
    assert all(url.startswith((f"http://127.0.0.1:{port}", "blob:", "data:")) for url in requests)
