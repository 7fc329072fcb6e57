"""Operations that reproduce the output of cuRAND's generators."""
