# Give data.train, with rows like
#   {"problem": "<image>What does the sign say?", "images": ["street.png"], "teacher_images": ["sign.png"]}
# To follow its accuracy, add data.eval and eval.reward. Tested on a tiny checkpoint, and unmeasured at full size.
output: runs/self-distillation
epochs: 1

model:
  path: Qwen/Qwen3-VL-8B-Instruct
  lora: {rank: 32}
  processor: {max_pixels: 1003520}

teacher:
  path: Qwen/Qwen3-VL-8B-Instruct  # the model's own, so it is not loaded twice
  processor: {max_pixels: 1003520}

rollout: {prompts: 64, group: 2, max_new_tokens: 512}
