# All text weights, with vLLM sampling on further GPUs. Its accuracy is unmeasured, and it has not run on GPUs.
# With Megatron: parallel.backend=megatron optim.offload=false parallel.processes=16 parallel.tensor=2 parallel.pipeline=2
output: runs/geometry3k-qwen3-vl-30b-a3b-full
steps: 60

model:
  path: Qwen/Qwen3-VL-30B-A3B-Instruct

data:
  train: hiyouga/geometry3k@train
  eval: hiyouga/geometry3k@test
  template: think.jinja
  max_prompt_tokens: 2048

reward: {math: 0.9, format: 0.1}

parallel: {ray: auto, processes: 8, expert: 8}
rollout:
  prompts: 512
  group: 5
  max_new_tokens: 2048
  max_staleness: 1
  engine: vllm
  vllm: {servers: 4, tensor: 2}
algorithm: {loss: gspo}
optim: {lr: 1.0e-6, weight_decay: 0.01, offload: true}
checkpoint: {every: 5}
eval: {every: 5}
