# Give data.train, such as openbmb/RLAIF-V-Dataset, or a file with rows like
#   {"prompt": "<image>What is on the table?", "images": ["a.png"], "chosen": "A cup.", "rejected": "A cup and a cat."}
# Tested on a tiny checkpoint. Its accuracy at full size is unmeasured.
method: dpo
output: runs/dpo
epochs: 1

model:
  path: Qwen/Qwen3-VL-8B-Instruct
  lora: {rank: 32}
  processor: {max_pixels: 1003520}

dpo: {rows: 32, beta: 0.1}
