"""Moving bytes and tensors between ranks. Nothing here checks that the ranks agree."""
