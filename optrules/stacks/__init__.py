"""Which layers a rule has, and which parameters each acts on."""
