"""Text generation: a prefill program for the prompt, and a decode program for each further token."""
