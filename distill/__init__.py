"""Layer-wise distillation: which convolutions pair up, how they are read, and the loss."""
