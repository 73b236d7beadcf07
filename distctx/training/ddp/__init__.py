"""Training a whole copy of the model on every rank, with torch's DistributedDataParallel."""
