"""The learner under `auto`, the propensity and the order value. It knows nothing of campaigns."""
