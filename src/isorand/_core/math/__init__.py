"""Elementary functions built from IEEE 754 operations, so that all targets give the same bits."""
