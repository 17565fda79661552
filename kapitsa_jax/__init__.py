"""An inference engine for hybrid language models whose cache changes no bit."""
