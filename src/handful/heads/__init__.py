"""Support embeddings and labels to class scores."""
