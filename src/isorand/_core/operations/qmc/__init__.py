"""Operations of the quasi-Monte Carlo engines."""
