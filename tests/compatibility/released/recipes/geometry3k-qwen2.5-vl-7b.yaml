# Tested on a tiny checkpoint. Its accuracy at full size is unmeasured, and the memory figure is arithmetic.
# All weights are trained. With AdamW and the KL reference that takes about 140 GiB before activations, more than
# one H100 or H200 has. Add parallel.processes=8, or on one 80 GB card model.lora.rank=32 optim.lr=1e-5.
output: runs/geometry3k-qwen2.5-vl-7b
steps: 60

model:
  path: Qwen/Qwen2.5-VL-7B-Instruct
  train_vision: true

data:
  train: hiyouga/geometry3k@train
  eval: hiyouga/geometry3k@test
  template: think.jinja
  max_prompt_tokens: 2048

reward: {math: 0.9, format: 0.1}

rollout: {prompts: 512, group: 5, max_new_tokens: 2048}
algorithm: {updates: 4, kl: 0.01}
optim: {lr: 1.0e-6, weight_decay: 0.01}
checkpoint: {every: 5}
eval: {every: 5}
