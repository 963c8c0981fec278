"""convopt's graph passes, one a file. Installed as `convopt_passes`."""
