"""Building a thread's rollouts again, from its recorded lines and its history."""
