"""What a run says about itself: on the console, in TensorBoard and in files."""
