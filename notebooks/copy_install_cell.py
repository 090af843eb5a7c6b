"""Copies the tour's install cell into the other notebooks, so that it is edited in one place."""

import json
from pathlib import Path


def install_cell(notebook):
    return next(cell for cell in notebook["cells"] if cell["cell_type"] == "code")


def main(folder):
    source = install_cell(json.loads((folder / "tour.ipynb").read_bytes()))["source"]
    for path in folder.glob("*.ipynb"):
        notebook = json.loads(path.read_bytes())
        install_cell(notebook)["source"] = source
        path.write_bytes(f"{json.dumps(notebook, indent=1, ensure_ascii=False)}\n".encode())


if __name__ == "__main__":
    main(Path(__file__).parent)
