"""What turns a function of mathematics into a rule: options, state and the updates dict."""
