# Run a copy with `tapetum train config.yaml`. Data and environment paths are relative to this file.
output: runs/agent
steps: 70

model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {rank: 8, alpha: 16}
  # 256 pixels and 16 tokens an image, to suit a laptop. These four only work together.
  processor:
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16

data:
  train: train.jsonl
  eval: eval.jsonl

environment: environment.py:Magnifier

rollout:
  prompts: 4
  group: 16
  max_new_tokens: 3
  max_turns: 2
  temperature: 1.3

optim:
  lr: 3.0e-4
  schedule: linear
