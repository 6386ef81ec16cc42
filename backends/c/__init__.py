"""The C back end: lowers an int8 model, schedules it, plans its memory and emits C."""
