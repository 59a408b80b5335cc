"""The package name reserved for exporting and publishing models. It has no contents yet."""
