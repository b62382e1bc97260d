"""Variables and effects: finding them, making them data flow, and ordering the rest."""
