"""Send bytes and tensors between ranks. Nothing here checks that the ranks make the same call."""
