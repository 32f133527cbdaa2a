"""What both trainers are given."""

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROCESSOR = {"do_image_splitting": False, "size": {"longest_edge": 512}}  # one tile of 64 tokens, as the tower takes it
PROMPTS, GROUP = 16, 8  # tapetum's defaults, as are the loss, the temperature and the optimizer
RANK = 16
LEARNING_RATE = 1e-4
TIMED_STEPS = 8  # alone on the GPU, where the runs themselves have shared it
