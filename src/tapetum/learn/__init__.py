"""An update: packing groups into micro-batches, running them for an objective, and the optimizer."""
