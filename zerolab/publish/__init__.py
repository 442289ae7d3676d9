"""Taking a model home: as a copy, for Ollama, or to the Hugging Face hub."""
