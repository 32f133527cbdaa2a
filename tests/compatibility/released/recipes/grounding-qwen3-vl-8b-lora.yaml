# Give data.train and data.eval, with rows like
#   {"problem": "the cup on the left", "image": "a.jpg", "answer": [x1, y1, x2, y2]}
# The answer may be a list of boxes. Its accuracy is unmeasured.
output: runs/grounding
epochs: 1

model:
  path: Qwen/Qwen3-VL-8B-Instruct
  lora: {rank: 32}
  processor: {max_pixels: 1003520}

data:
  template: "Locate {{ content }} in the image, and output the bounding box coordinates in JSON format."
  boxes: pixels  # of the stored image; the model answers in its own coordinates

reward: box_iou

rollout:
  prompts: 32
  group: 8
  max_new_tokens: 256

optim:
  lr: 1.0e-5
