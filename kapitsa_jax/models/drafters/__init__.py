"""Models that guess the next tokens of a target model."""
