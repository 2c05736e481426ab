"""The trained model, and the files that store it."""
