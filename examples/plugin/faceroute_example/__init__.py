"""An example of each faceroute component type. They illustrate the interfaces, and are not for production."""
