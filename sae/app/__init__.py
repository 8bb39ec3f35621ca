"""The web page. Streamlit puts its script's folder on the import path, so it has its own."""

from pathlib import Path

from gevit.extras import require

HOSTS = "127.0.0.1", "localhost"  # another site could point a name of its own at this address
# On the command line, these beat any config file and the environment.
SETTINGS = {
    "server.address": "127.0.0.1",
    "server.headless": "true",  # or it asks for an email address
    "server.enableCORS": "true",
    "server.enableXsrfProtection": "true",
    "server.fileWatcherType": "none",
    "browser.gatherUsageStats": "false",
    "client.toolbarMode": "minimal",
}


def serve(folder: Path, port: int) -> None:
    streamlit = require("streamlit.web.cli", "search")
    from sae.collection import Collection

    Collection(folder)  # so that a wrong folder is refused in the terminal
    flags = [f"--{name}={value}" for name, value in (SETTINGS | {"server.port": port}).items()]
    flags += [f"--server.allowedHosts={host}" for host in HOSTS]
    page = Path(__file__).with_name("search_page.py")
    streamlit.main(["run", str(page), *flags, "--", str(folder.resolve())], standalone_mode=False)
