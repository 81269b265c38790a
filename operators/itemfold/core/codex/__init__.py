"""From a Codex message to the rule that it is for. Only this part of the core reads message shapes."""
