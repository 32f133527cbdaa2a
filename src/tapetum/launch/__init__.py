"""Starting a run on local ranks, under torchrun or on Ray, and the calls between its ranks."""
