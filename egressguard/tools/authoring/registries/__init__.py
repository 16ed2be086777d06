"""Finding package registries by asking the user's own tools, without the network."""
