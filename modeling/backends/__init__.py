"""What inference, training and exports know of a model, whether its class is ours or transformers'."""
