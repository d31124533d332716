"""JSON Schemas: reading them from files, bundling them into one document, and validating values."""
