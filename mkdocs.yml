site_name: optrules
theme:
  name: readthedocs
  highlightjs: false
strict: true
validation:
  omitted_files: warn
  anchors: warn
exclude_docs: |
  hooks.py
  __pycache__/
hooks: [docs/hooks.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/hooks.py]
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            show_overloads: false
            merge_init_into_class: true
            filters: ["!^_", "^__call__$"]
            docstring_options: {warn_missing_types: false}
nav:
  - index.md
  - tutorial.md
  - glossary.md
  - Training:
      - calling.md
      - choosing.md
      - wrappers.md
      - clipping.md
      - schedules.md
      - regularization.md
      - groups.md
      - averaging.md
      - curve-fit.md
      - minimize.md
      - line-search.md
  - Running:
      - configs.md
      - checkpoints.md
      - speed.md
      - pymc.md
      - arrays.md
      - gpu.md
      - distributed.md
      - migration.md
  - Extending: [writing-rules.md, architecture.md]
  - Reference:
      - reference/rules.md
      - reference/wrappers.md
      - reference/schedules.md
      - reference/functions.md
      - reference/toolkit.md
      - reference/checkpoint-format.md
      - benchmarks.md
