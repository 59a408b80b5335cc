"""A config class per family, and the geometry that a family's processor and model must agree on."""
