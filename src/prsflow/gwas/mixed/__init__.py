"""The leave-one-chromosome-out (LOCO) mixed model."""
