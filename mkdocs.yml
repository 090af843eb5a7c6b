# `mkdocs build` writes the manual to site/, and fails on any warning. `mkdocs serve` shows it.
site_name: optax-ext
site_description: The classical optimisation toolbox for JAX, as Optax gradient transformations.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

exclude_docs: |
  theme/*.py
  __pycache__/
hooks: [docs/theme/hooks.py]
extra_css: [theme/style.css]
extra_javascript: [theme/search.js]
watch: [optax_ext]

theme:
  name: material
  font: false # The site loads nothing from another host.
  icon: { logo: material/chart-bell-curve-cumulative }
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: indigo }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: indigo }

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  # So that `ftrl` finds `ox.ftrl(0.1)` and `optax_ext.ftrl`.
  - search: { separator: '[\s\-.,:;()\[\]="/]+' }
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/theme/docstrings.py]
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            docstring_section_style: list
            filters: ["!^_"]
            line_length: 92
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Start: index.md
  - choosing.md
  - notebooks.md
  - Running a method:
      - solvers.md
      - long_solves.md
      - data.md
      - statuses.md
      - methods.md
      - devices.md
  - Families:
      - first_order.md
      - online_l1.md
      - proximal.md
      - second_order.md
      - least_squares.md
      - constraints.md
      - sparse_constraints.md
      - alternating.md
      - search.md
  - Ready-made models:
      - likelihoods.md
      - models.md
      - qp.md
      - discrete.md
  - Sparse learning:
      - learner.md
      - embeddings.md
      - command.md
      - files.md
      - normalization.md
      - saved_models.md
      - serving.md
  - With other libraries:
      - estimators.md
      - model_libraries.md
      - nnx.md
      - checkpoints.md
  - Coming from:
      - SciPy: scipy.md
      - scikit-learn: scikit_learn.md
      - JAXopt: jaxopt.md
      - Vowpal Wabbit: vowpal_wabbit.md
  - Reference:
      - performance.md
      - API:
          - api/drivers.md
          - api/first_order.md
          - api/online_l1.md
          - api/proximal.md
          - api/second_order.md
          - api/least_squares.md
          - api/constraints.md
          - api/alternating.md
          - api/search.md
          - api/learner.md
          - api/embeddings.md
          - api/models.md
          - api/io.md
          - api/scoring.md
          - api/estimators.md
  - Development:
      - new_method.md
      - contributing.md
