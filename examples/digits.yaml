# scripts/example --config examples/digits.yaml --checkpoint digits.safetensors
optimizer:
  name: AdamW
  lr: {name: warmup, steps: 40, schedule: {name: cosine, peak: 5e-3, steps: 1600}}
  betas: [0.9, 0.99]
  wrappers:  # The outermost first.
    - {name: clip, max_norm: 5}
    - nan_guard
