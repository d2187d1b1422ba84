"""Pictures, video and sound: the one place that decodes them."""
