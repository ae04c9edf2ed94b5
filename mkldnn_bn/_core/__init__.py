"""What every route shares: the call, its checks, the activations and the settings."""
