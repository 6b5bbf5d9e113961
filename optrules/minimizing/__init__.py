"""Steps a rule until it converges, and says whether it did."""
