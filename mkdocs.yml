site_name: jaxconf
site_description: Conformal prediction as pure, jit-compiled JAX functions
strict: true
exclude_docs: "*.py"
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
extra_css: [style.css]

hooks: [docs/hooks.py]

markdown_extensions:
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocs-jupyter: { include: ["*.ipynb"], cache: false }
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/hooks.py]
            members_order: source
            docstring_section_style: list
            filters: ["!^_", "!^tree_"]
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false

# docs/hooks.py adds the notebooks and the reference.
nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - choosing.md
      - troubleshooting.md
  - Predict sets and intervals:
      - calibrating.md
      - tokens.md
      - regions.md
      - conditional.md
      - combining.md
      - beyond-split.md
  - Make decisions:
      - risk.md
      - outliers.md
      - predictive.md
  - Follow changing data:
      - shift.md
      - streams.md
  - Run experiments:
      - comparing.md
      - simulating.md
      - extending.md
  - Fit it into your code:
      - flax.md
      - storing.md
      - migrating.md
  - Facts:
      - guarantees.md
      - numerics.md
      - performance.md
      - CHANGELOG.md
      - contributing.md
