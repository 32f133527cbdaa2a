"""The one door for other tools' formats: their rows, their reward functions and their tools."""
