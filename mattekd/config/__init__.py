"""What a user asks for: settings, flags, recipes and the DeepSpeed JSON. No torch is imported."""
