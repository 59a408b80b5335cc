"""What all processors share: from messages to a batch."""
