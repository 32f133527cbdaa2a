# Give data.train: questions about details of large images. Its accuracy is unmeasured.
output: runs/zoom
steps: 200

model:
  path: Qwen/Qwen3-VL-8B-Instruct
  lora: {rank: 32}
  processor: {max_pixels: 1003520}  # the model sees this much, and the tool crops the original

data:
  template: "{{ content }} Zoom in if you need to, then give your answer inside <answer></answer>."

tools: [{mcp: python python_server.py}]
reward: exact_match

rollout:
  prompts: 32
  group: 8
  max_new_tokens: 512
  max_turns: 4
  max_episode_tokens: 6144

optim:
  lr: 1.0e-5
