"""Runs notebooks in a Jupyter kernel, and fails if a cell raises or a notebook draws nothing."""

import argparse
import base64
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from jupyter_client.manager import KernelManager

_CELL_SECONDS = 600


def execute(notebook: Path) -> list[bytes]:
    """Returns the plots, as PNG."""
    plots = []

    def receive(message: dict[str, Any]) -> None:
        content = message["content"]
        if image := content.get("data", {}).get("image/png"):
            plots.append(base64.b64decode(image))
        elif message["msg_type"] == "stream":
            print(content["text"], end="")

    cells = json.loads(notebook.read_text())["cells"]
    with tempfile.TemporaryDirectory() as folder:
        # Unix sockets, so that nothing listens on the network.
        manager = KernelManager(transport="ipc", ip=f"{folder}/kernel")
        manager.start_kernel(cwd=notebook.parent)
        client = manager.client()
        try:
            client.start_channels()
            client.wait_for_ready(_CELL_SECONDS)
            for source in ("".join(c["source"]) for c in cells if c["cell_type"] == "code"):
                reply = client.execute_interactive(
                    source, timeout=_CELL_SECONDS, output_hook=receive
                )
                if reply["content"]["status"] != "ok":
                    sys.exit("\n".join([f"{notebook} failed:", *reply["content"]["traceback"]]))
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
    return plots


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="+", type=Path)
    parser.add_argument("--plots", type=Path, help="a folder in which to save the plots")
    options = parser.parse_args()
    for notebook in options.notebooks:
        print(f"Running {notebook}", flush=True)
        if not (plots := execute(notebook)):
            sys.exit(f"{notebook} drew no plot")
        for index, plot in enumerate(plots if options.plots else []):
            options.plots.mkdir(parents=True, exist_ok=True)
            (options.plots / f"{notebook.stem}-{index}.png").write_bytes(plot)


if __name__ == "__main__":
    main()
