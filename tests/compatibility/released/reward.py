def reward(completion_ids):
    return [sum(ids) % 100 / 100 for ids in completion_ids]
