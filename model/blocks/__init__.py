"""The layers and stages that the networks are built from."""
