"""How many people must stand behind a value before it may leave a site or enter an export."""

MIN_PEOPLE = 5
