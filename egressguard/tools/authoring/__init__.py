"""Help with writing a policy: a first draft, lint, edits, importers and registries."""
