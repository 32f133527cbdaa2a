"""This folder is on the path of the vLLM servers that tapetum starts, which may not have tapetum installed."""
