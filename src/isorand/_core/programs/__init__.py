"""User-defined samplers as data, and their emission as DSL code."""
