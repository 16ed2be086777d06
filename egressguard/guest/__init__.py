"""Code that runs inside a sandbox. The guard does not trust it, and it uses only the standard library."""
