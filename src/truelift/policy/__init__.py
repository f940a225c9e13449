"""From predictions to decisions: budgets, allocation and plans."""
