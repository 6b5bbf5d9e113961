"""What one call of a rule made, so that its values can be found again."""
