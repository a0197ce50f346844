"""Client code shared by local and cluster runs: options, manifests, environment and run history."""
