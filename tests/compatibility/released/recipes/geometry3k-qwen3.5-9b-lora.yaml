# Tested on a tiny checkpoint. Its accuracy at full size is unmeasured, and the memory figure is arithmetic.
# LoRA and the tower take about 30 GiB before activations.
output: runs/geometry3k-qwen3.5-9b-lora
steps: 60

model:
  path: Qwen/Qwen3.5-9B
  train_vision: true
  lora: {rank: 32}
  template_kwargs: {enable_thinking: true}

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
