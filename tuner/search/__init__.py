"""The Optuna studies and samplers, the tuning loop and the final race."""
