"""What all models share: the backbone, the head, generation and checkpoint loading."""
