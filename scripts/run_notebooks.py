"""Execute notebooks: all of them, or those named. With --write, store their outputs, less the interactive views."""

import argparse
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).resolve().parents[1] / "notebooks"
LARGEST_HTML = 200_000  # a circuitsvis view carries its whole JavaScript bundle


def keep_static(notebook: nbformat.NotebookNode) -> None:
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        kept = []
        for output in cell.get("outputs", []):
            data = output.get("data", {})
            if "application/vnd.jupyter.widget-view+json" in data or output.get("name") == "stderr":
                continue
            if len(data.get("text/html", "")) > LARGEST_HTML:
                output["data"] = {"text/plain": "An interactive view appears here when the notebook is run."}
            kept.append(output)
        if "outputs" in cell:
            cell["outputs"] = kept


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, default=sorted(FOLDER.glob("*.ipynb")))
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    for path in arguments.paths:
        notebook, start = nbformat.read(path, as_version=4), time.perf_counter()
        NotebookClient(notebook, timeout=900, record_timing=False, kernel_name="python3").execute()
        print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)
        if arguments.write:
            keep_static(notebook)
            nbformat.write(notebook, path)


if __name__ == "__main__":
    main()
