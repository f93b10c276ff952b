site_name: jaxgd
theme: readthedocs
strict: true
validation:
  anchors: warn
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Tasks:
      - modes.md
      - methods.md
      - training.md
      - constraints.md
      - uncertainty.md
      - sweeps.md
      - transformations.md
      - checkpoints.md
      - scaling.md
      - tables.md
      - gpu.md
      - devices.md
      - estimators.md
      - plots.md
      - migrating.md
      - examples.md
  - Reference:
      - verdicts.md
      - api.md
      - combinations.md
      - performance.md
      - benchmarks.md
      - checkpoint-format.md
      - architecture.md
      - contributing.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            members_order: source
