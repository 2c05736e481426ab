"""Routes and their components, which turn aligned faces into calibrated evidence."""
