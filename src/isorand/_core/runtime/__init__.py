"""Launch plans, their native executor, and the generator state that they advance."""
