"""The session extractor in C, which turns frames into verdicts on the microcontroller."""
