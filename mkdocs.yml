site_name: optrules
theme:
  name: readthedocs
  highlightjs: false
strict: true
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Rules: [rules.md, choosing.md, newer-rules.md, second-order.md, schedules.md]
  - Wrappers: [wrappers.md, clipping.md, constraints.md, steps.md, averaging.md, groups.md]
  - Running: [configs.md, checkpoints.md, pymc.md, gpu.md, distributed.md, migration.md]
  - Reference: [api.md, writing-rules.md, fusion.md, benchmarks.md]
