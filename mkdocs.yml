site_name: jaxgd
theme: readthedocs
strict: true
validation:
  anchors: warn
nav:
  - index.md
  - modes.md
  - methods.md
  - verdicts.md
  - features.md
  - constraints.md
  - uncertainty.md
  - sweeps.md
  - estimators.md
  - scaling.md
  - tables.md
  - gpu.md
  - migrating.md
  - performance.md
  - architecture.md
  - checkpoint-format.md
  - api.md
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
