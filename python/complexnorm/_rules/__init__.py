"""Rules: functions that compute a foreign module's output from its live state, by our ops."""
