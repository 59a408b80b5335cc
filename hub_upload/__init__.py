"""Export: merged weights, bundled code, the model card and the upload."""
