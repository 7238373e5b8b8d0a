"""Draw the README's figure: `python docs/figure.py`. It continues the README's example."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

from jaxconf import plot

here, example = Path(__file__).parent, {}
exec(
    re.findall(r"(?s)```python\n(.*?)```", (here.parent / "README.md").read_text(encoding="utf-8"))[0],
    example,
)
figure, ax = plt.subplots(figsize=(6, 2.4), layout="constrained")
plot.coverage_histogram(example["study"], ax=ax)
figure.savefig(here / "coverage.png", dpi=100)
