# Needs the gymnasium extra. Its accuracy is unmeasured.
output: runs/frozenlake
steps: 200

model:
  path: Qwen/Qwen2.5-VL-3B-Instruct

data:
  system_prompt: >-
    You play FrozenLake. Walk to the gift without stepping into a hole.
    Think briefly, then give one move inside <answer></answer>.

environment: gymnasium:FrozenLake-v1
environment_kwargs: {is_slippery: false}

rollout:
  prompts: 16
  group: 8
  max_new_tokens: 128
  max_turns: 12
  stop: </answer>
