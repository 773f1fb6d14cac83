"""Those who write candidates: rules, a language model, and Optuna for settings."""
