# Give data.train: questions about details of large images. Its accuracy is unmeasured.
# The model's Python runs with your rights. That is no sandbox: train in a container that you can afford to lose.
output: runs/python
steps: 200

model:
  path: Qwen/Qwen3-VL-8B-Instruct
  lora: {rank: 32}
  processor: {max_pixels: 1003520}  # the model sees this much, and its code gets the original

data:
  template: "{{ content }} Run Python on the image if you need to, then give your answer inside <answer></answer>."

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
