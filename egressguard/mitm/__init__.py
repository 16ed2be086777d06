"""The first release's path to the addon."""
