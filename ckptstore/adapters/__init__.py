"""What a training script imports: one module for each framework that drives saves."""
