"""The parts of `Recognizer`: results, streams, long recordings and output formats."""
