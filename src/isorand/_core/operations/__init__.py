"""Operations: pure functions from the shapes of a call to its launch plan."""
