"""Rules and wrappers that evaluate the loss again."""
