"""Finding, fitting and running nsys."""
