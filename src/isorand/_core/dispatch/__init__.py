"""From a public method call to a cached plan and its execution."""
