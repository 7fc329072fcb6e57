"""The private implementation. Each package imports only from the layers below it."""
