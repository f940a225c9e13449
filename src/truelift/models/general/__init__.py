"""The default model beyond the papers' setting: numeric outcomes, doses, leaks and guardrails."""
