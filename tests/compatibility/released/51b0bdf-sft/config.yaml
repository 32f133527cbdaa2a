output: /ROOT/51b0bdf-sft
method: sft
steps: 2
epochs: null
seed: 0
device: auto
model:
  path: /ROOT/model
  dtype: float32
  implementation: auto
  trust_remote_code: false
  quantize: null
  train_vision: false
  text_only: false
  processor: {}
  template_kwargs: {}
  lora:
    rank: 2
    alpha: null
    targets: null
    path: null
  routing_replay: true
data:
  train: /ROOT/replies.jsonl
  eval: /ROOT/replies.jsonl
  media_root: null
  columns:
    prompt: null
    images: null
    videos: null
    answer: null
    response: null
  system_prompt: null
  template: null
  response_prefix: ''
  boxes: null
  shuffle: true
  max_prompt_tokens: 16384
  max_image_pixels: 64000000
  max_bad_rows: 100
  video:
    fps: 2.0
    max_frames: 64
    max_pixels: null
    max_seconds: 3600.0
reward: []
teacher:
  path: null
  weight: 1.0
  processor: {}
sft:
  rows: 3
callbacks: []
environment: null
environment_kwargs: {}
tools: []
scoring:
  timeout: 30.0
  workers: 1
  convention: auto
  completions: auto
  retry: true
rollout:
  prompts: 2
  group: 4
  max_new_tokens: 5
  stop: []
  max_turns: 10
  max_episode_tokens: null
  keep_images: null
  env_timeout: 60.0
  env_workers: 256
  temperature: 1.0
  top_p: 1.0
  top_k: null
  engine: native
  url: null
  device: null
  precision: null
  max_staleness: 0
  cache_gib: null
  max_batch: 1024
  vllm:
    command: vllm
    args: []
    gpus: null
    servers: null
    tensor: 1
    sleep: null
    transport: disk
    lora: merged
    folder: null
    bucket_mib: 512.0
    max_gap: null
    timeout: 1800.0
    patience: 120.0
    retries: 3
algorithm:
  advantage: grpo
  loss: clip
  average: null
  clip_low: null
  clip_high: null
  dual_clip: null
  sapo_tau_positive: 1.0
  sapo_tau_negative: 1.05
  kl: 0.0
  entropy: 0.0
  updates: 1
  ratio: auto
  importance_cap: 2.0
  max_refills: 0
  overlong_buffer: 0
  overlong_penalty: 1.0
  mask_truncated: false
optim:
  name: adamw
  lr: 0.001
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.0
  max_grad_norm: 1.0
  schedule: constant
  warmup_steps: 0
  tokens_per_microbatch: null
  activation_checkpointing: null
  offload: false
parallel:
  processes: 1
  tensor: 1
  expert: 1
  context: 1
  pipeline: 1
  backend: torch
  ray: null
  restarts: 3
checkpoint:
  every: 50
  keep: 2
  best: null
eval:
  every: 0
  rows: 2
  samples: 0
  pass_reward: 0.5
  reward: []
log:
  groups: 32
  tensorboard: false
  wandb: null
