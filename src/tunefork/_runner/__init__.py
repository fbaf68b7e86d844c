"""The one loop: message, engine, journal, executor."""
