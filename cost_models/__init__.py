"""convopt's cost models, one a file. Installed as `convopt_cost_models`."""
