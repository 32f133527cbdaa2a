# Tested on a tiny checkpoint. Its accuracy at full size is unmeasured, and the memory figure is arithmetic.
# LoRA, because training every expert would take about 520 GiB. This takes about 68 GiB before activations,
# so it wants an H200. The recipe ending in -full trains every expert, on several GPUs.
output: runs/geometry3k-qwen3-vl-30b-a3b
steps: 60

model:
  path: Qwen/Qwen3-VL-30B-A3B-Instruct
  train_vision: true
  lora: {rank: 32}

data:
  train: hiyouga/geometry3k@train
  eval: hiyouga/geometry3k@test
  template: think.jinja
  max_prompt_tokens: 2048

reward: {math: 0.9, format: 0.1}

rollout: {prompts: 512, group: 5, max_new_tokens: 2048}
algorithm: {updates: 4, kl: 0.01}
optim: {lr: 1.0e-5, weight_decay: 0.01}
checkpoint: {every: 5}
eval: {every: 5}
