"""Execute the notebooks: `python notebooks/run.py`. With `--save`, store their new outputs."""

import argparse
from pathlib import Path

import nbformat
from nbclient import NotebookClient

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("notebooks", nargs="*", type=Path, default=sorted(Path(__file__).parent.glob("*.ipynb")))
parser.add_argument("--save", action="store_true")
arguments = parser.parse_args()

for path in arguments.notebooks:
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=900, record_timing=False, coalesce_streams=True).execute(cwd=path.parent)
    if arguments.save:
        for cell in notebook.cells:  # warnings and progress bars name paths, and differ from run to run
            if cell.cell_type == "code":
                cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        nbformat.write(notebook, path)
    print(f"ran {path.name}")
