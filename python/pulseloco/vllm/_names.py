"""The names by which users choose the plug-in."""

BACKEND = "pulseloco"
VARIABLE = "PULSELOCO_CHAIN"
